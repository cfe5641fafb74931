"""The number that a text gives as its result. No expression is worked out, and no part of one counts as a result."""

import re
from fractions import Fraction

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?"
_NUMBER = re.compile(
    # After a word or a bracket, as in 10-5, a dash is no sign.
    r"(?P<minus>(?<![A-Za-z0-9)}\]-])-)?"
    rf"(?:\\frac\{{ ?(?P<above>-?{_DECIMAL}) ?\}}\{{ ?(?P<below>-?{_DECIMAL}) ?\}}"
    rf"|(?P<value>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?)"
)

_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox|boldsymbol) ?"
_LENGTH = r"[mcdk]?m|in|inch|inches|ft|feet|yd|mi|units?|met(?:er|re)s?|s"
# Ways of writing that leave the value as it is, each with its plain form. The order matters.
_SPELLINGS = [
    (re.compile(spelling), plain)
    for spelling, plain in (
        (r"\N{MINUS SIGN}|\N{EN DASH}", "-"),
        (r"(?<=[0-9])(?:\{,\}|,\\!|\\,|\N{THIN SPACE}|\N{NARROW NO-BREAK SPACE})(?=[0-9]{3})", ","),
        (rf"{_FONT}\{{([-0-9][^{{}}]*)\}}", r"\1"),
        (rf"{_FONT}\{{([^{{}}]*)\}}", r" \1"),
        (r"(?<![0-9)])\*\*|\*\*(?![0-9(-])", ""),  # Markdown's bold, and not the power in 2**10
        (r"\\[()\[\]!]|(?:US)?\\?[$€£¥₹]|\\(?:left|right|displaystyle)\b", ""),
        (r"\\[,;: ]|\\q?quad\b|~", " "),
        (r"[^\S\n]+", " "),
        (r"(=|\bis|\{) ?- (?=[0-9.\\])", r"\1 -"),
        (r"\\%", "%"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree\b", "°"),
        (rf"(?<![A-Za-z])({_LENGTH}) ?(?:\^[23]|\^\{{[23]\}}|[²³])(?![0-9])", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(?:([0-9])|\{([0-9]+)\}) ?(?:([0-9])|\{([0-9]+)\})", r"\\frac{\1\2}{\3\4}"),
        (r"\\(?:boxed|fbox) ?\{", r"\\boxed{"),
    )
]

_BOX = "\\boxed{"
_JOINER = r"(?:[,;]|,?[ ](?:or|and))[ ]?"
_AFTER_ANOTHER_BOX = re.compile(rf"\\boxed\{{(?P<content>(?:[^{{}}]|\{{[^{{}}]*\}})*)\}} ?{_JOINER}(?:\w ?= ?)?\Z")
# Chat models also write Markdown headings: "#### Step 2", or "#### 2. Add them" with more below.
_MARKED = re.compile(r"#{4,}+(?![ *]*(?:Step\b|[0-9]+\. +\S.*\n\s*\S))\s*(.*)")

_VARIABLE = r"(?<![A-Za-z<\/'])(?!a[ ][a-z]{2})[A-Za-z](?![A-Za-z])"
_OPERATOR = r"(?:[-+*/<>×÷·]|\*\*|[<>!]=)"  # noqa: RUF001
# What makes a number part of an expression, a range or a list, where it stands directly before or after it.
_BINDS_BEFORE = re.compile(
    rf"""(?:
        # 1 + 2, x < 2
        (?:[0-9)}}\]%°π]|{_VARIABLE})(?:{_OPERATOR}|[ ]{_OPERATOR}[ ]|[ ][-+/<>][ ]?|[-+/<>][ ])[ ]?[({{]*
        | [A-Za-z][-+*/][({{]*                                              # pi/2
        | [\^√∛±≤≥≠][ ]?[({{]*                                              # 10^2, √2
        | [A-Za-z0-9}}]_\{{?                                                # an index or a base
        | \\(?!approx|boxed|to\b|implies|[Rr]ightarrow|therefore)[A-Za-z]+[ ]?[({{\[]*  # \sqrt 2, \log 2
        | [A-Za-z0-9)][(\[]? | \}}\{{? | \]\{{ | -[({{]                     # x2, f(2), a denominator
        | [0-9][.: °'] | [0-9][ ](?:x|to|:|times)[ ]                        # 1.2.3, 3:45, 1 1/2
        | [0-9}}]{_JOINER}                                                  # 1, 2
        | [A-Za-z][ ]?=[ ]?-?[0-9.]+{_JOINER}[A-Za-z][ ]?=[ ]?              # x = 1 or x = 2
        | \b(?i:sqrt|log|ln|sin|cos|tan|root[ ]of|power[ ]of|negative|minus|plus|divided[ ]by
                |not|at[ ]least|at[ ]most|(?:less|fewer|more|greater)[ ]than)[ ]
    )\Z""",
    re.VERBOSE,
)
_UNIT = r"[mcdk]?m|[mk]?g|m?[lL]|m?s|sec|h|hrs?|min|mph|lbs?|oz|ft|in|yd|mi|st|nd|rd|th"
_BINDS_AFTER = re.compile(
    rf"""
        # 2 + 1, 2 - x, but not 2/hour
        [)}}]*(?:{_OPERATOR}|[ ]{_OPERATOR}[ ]|[ ][-+/<>])(?:[0-9(\\√π]|(?!{_UNIT}){_VARIABLE})
        | [ ]?[\^√±≤≥≠²³¹⁰-⁹¼-¾⅐-⅞\u03b1-\u03bb\u03bd-\u03c9百千万亿]           # 2^3, 2π, but not 2 μm
        | [ ]?/[ ]?(?!(?:{_UNIT}|d)\b)[A-Za-z]\b                            # 2/x, but not 2/h
        | _[0-9{{] | \( | [.:°'][0-9] | [ ][0-9] | [ ](?:x|to|:)[ ][0-9]
        | [ ]?\.?\\(?!\\|end\b)[A-Za-z]                                     # 2\sqrt x, 3\pi
        | (?!(?:{_UNIT})\b)[A-Za-z]                                         # 2x, 3i, 5k
        | [ ](?![agmlsh])[a-z](?![A-Za-z]|\.[a-z]|-[a-z]{{3}})              # 2 x, but not 2 m
        | {_JOINER}(?:[A-Za-z][ ]?=[ ]?)?-?[0-9]                            # 2 or 3
        | [ ](?i:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial|pi|[ap]\.?m
                |sqrt|log|ln|sin|cos|tan|and[ ]a[ ]half|or[ ](?:more|less|fewer))s?\b
    """,
    re.VERBOSE,
)
_CONTEXT = 80  # characters before a number that are looked at, so that the cost does not grow with the text

# What a box may hold around its number: a name, a sum or a phrase that leads to it, and a unit.
_LEAD = re.compile(r"(?:(?:\\?[A-Za-z]+(?:_\{?\w+\}?)?|[^A-Za-z]+) ?(?:=|≈|\\approx)|[A-Za-z ]+(?::| is)|about)? ?\+?")
_TRAIL = re.compile(r"(?! ?-)(?:[^\W\d]|[ %°./'\"-])*")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}|[^\W\x00-\u2fff]")
_CLAUSE_END = re.compile(r"[.!?:] |[\n=≈。]| (?:is|are|so) ")


def final_number(text: str) -> Fraction | None:
    """The result that a completion gives. None if that is not one number."""
    text = _plainly(text)
    if _last_box(text) or _last_marked(text):
        return _announced_number(text)
    numbers = list(_NUMBER.finditer(text))
    return _value_if_alone(numbers[-1]) if numbers else None


def expected_number(answer: str) -> Fraction | None:
    """The result that a row's answer gives. It is read more strictly, since a wrong guess would pay wrong answers."""
    text = _plainly(answer).strip()
    if _last_box(text) or _last_marked(text):
        return _announced_number(text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    last = numbers[-1]
    if not _WORD.search(text, 0, last.start()):
        return _only_number(text)
    if len(numbers) > 1 and not _CLAUSE_END.search(text, numbers[-2].end(), last.start()):
        return None  # such as "2 hours 30 minutes"
    return _value_if_alone(last)


def _plainly(text: str) -> str:
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    return text


def _announced_number(text: str) -> Fraction | None:
    """The number of the last box, or else that after the last ####."""
    if content := _last_box(text):
        start = text.rfind(_BOX)
        other = _AFTER_ANOTHER_BOX.search(text, max(0, start - _CONTEXT), start)
        if other and other["content"].strip() != content:
            return None
        return _only_number(content)
    number = _last_marked(text)
    return _value_if_alone(number) if number else None


def _last_box(text: str) -> str:
    """What the last box holds. Empty if there is none, or if it is never closed."""
    _, box, rest = text.rpartition(_BOX)
    if not box:
        return ""
    depth = 1
    for index, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return rest[:index].strip()
    return ""


def _last_marked(text: str) -> re.Match[str] | None:
    numbers = [number for line in _MARKED.findall(text) if (number := _NUMBER.search(line))]
    return numbers[-1] if numbers else None


def _only_number(formula: str) -> Fraction | None:
    """The value of a formula that is one number, with at most a lead such as `x =` and a unit."""
    numbers = list(_NUMBER.finditer(formula))
    if not numbers:
        return None
    last = numbers[-1]
    if not _LEAD.fullmatch(formula, 0, last.start()) or not _TRAIL.fullmatch(formula, last.end()):
        return None
    return None if _BINDS_AFTER.match(formula, last.end()) else _value(last)


def _value_if_alone(number: re.Match[str]) -> Fraction | None:
    start, end = number.span()
    if _BINDS_BEFORE.search(number.string, max(0, start - _CONTEXT), start) or _BINDS_AFTER.match(number.string, end):
        return None
    return _value(number)


def _value(number: re.Match[str]) -> Fraction | None:
    above = number["above"] or number["value"]
    below = number["below"] or number["divisor"] or "1"
    try:
        value = Fraction(above.replace(",", "")) / Fraction(below.replace(",", ""))
    except (ZeroDivisionError, ValueError):  # Python refuses to read thousands of digits
        return None
    return -value if number["minus"] else value
