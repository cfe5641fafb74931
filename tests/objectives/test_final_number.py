"""What the reward final_number reads in a completion and in a row's answer."""

import random
from fractions import Fraction

import pytest

from megatrain_cli.errors import InputError
from megatrain_cli.objectives.rewards.final_number import expected_number, final_number
from tests.objectives.test_rewards import finished, rewards_of, rows_of

# None of these is the number that it ends or begins with.
EXPRESSIONS = r"""
    2\sqrt{3} ; 2 \sqrt 3 ; \sqrt{3} ; \sqrt[3]{2} ; sqrt(3) ; 2√3 ; \frac{\sqrt{3}}{2} ; \frac{x}{2} ; \frac{1}{x}
    2^{10} ; 2^10 ; 2**10 ; 2^{-1} ; 2² ; e^2 ; x^2 ; 2^n ; 3 \times 10^8 ; 3 x 4 ; 3*4 ; 3 \cdot 4 ; 101_2 ; 101_{2}
    3\pi ; 3 \pi ; 3π ; 3 pi ; \pi/2 ; pi/2 ; 2x ; 2 x ; 3i ; 1+2i ; x+1 ; x - 1 ; 1 - x ; 18 + 2 ; 10-15 ; 10 -15
    (2)-3 ; 2θ ; 2 sin x ; 30°15' ; 2万 ; 4/x ; 1 / n ; less than 3 ; at least 3
    1 1/2 ; 1\frac{1}{2} ; 1 \frac12 ; 2½ ; 0.\overline{3} ; 0.1\overline{6} ; 3:4 ; 3 : 4 ; 1.2.3 ; 1/2/2020 ; 3 to 4
    1,2,3 ; 3, 4 ; 12,3456 ; 3 or 4 ; 3 \text{ or } 4 ; x = 1 or x = 2 ; x=1, y=2 ; (1, 2) ; [0, 5) ; \{1, 2\}
    \pm 3 ; ±3 ; x > 3 ; x<3 ; x \le 3 ; x ≥ 3 ; 3 < x ; \log 2 ; \log_2 8 ; \sin(30) ; f(2) ; \binom{5}{2} ; B2
    5 million ; 5\text{ billion} ; 5k ; 5 p.m. ; 4 squared ; **5** + **3** ; -(5) ; 5 or more ; 1/0
"""
EXPRESSIONS = [text.strip() for line in EXPRESSIONS.strip().splitlines() for text in line.split(" ; ")]
NUMBERS = {
    "1,250": 1250,
    r"\$1250.00": 1250,
    "1.25e3": 1250,
    "1{,}000": 1000,
    r"10,\!000": 10000,
    "-$1,200": -1200,
    "\N{MINUS SIGN}5": -5,
    "\N{EN DASH}5": -5,
    "x = -5": -5,
    "x_1 = 5": 5,
    "2 + 3 = 5": 5,
    "-.5": "-1/2",
    "-3/4": "-3/4",
    "3 / 4": "3/4",
    r"-\dfrac{1}{2}": "-1/2",
    r"\frac12": "1/2",
    r"50\%": 50,
    r"30^\circ": 30,
    "30°C": 30,
    "5cm": 5,
    "5 km/h": 5,
    "$5/h": 5,
    "25 m²": 25,
    r"25\text{ cm}^2": 25,
    r"18 \text{ dollars}": 18,
    r"-\mathbf{7}": -7,
    "x = - 7": -7,
    "3rd": 3,
    "9007199254740993": 2**53 + 1,
}
SETTINGS = [r"So $\boxed{%s}$ after 9 tries.", "It took 9 tries.\n#### %s", "After 9 tries, the answer is **%s**."]


@pytest.mark.parametrize("setting", ["%s", *SETTINGS])
def test_no_part_of_an_expression_is_a_result(setting):
    readings = {text: (final_number(setting % text), expected_number(setting % text)) for text in EXPRESSIONS}
    assert {text: found for text, found in readings.items() if found != (None, None)} == {}


@pytest.mark.parametrize("setting", ["%s", *SETTINGS])
def test_a_number_is_read_however_it_is_written(setting):
    expected = {text: Fraction(value) for text, value in NUMBERS.items()}
    if "####" in setting:  # the first number counts there
        del expected["x_1 = 5"], expected["2 + 3 = 5"]
    assert {text: final_number(setting % text) for text in expected} == expected
    assert {text: expected_number(setting % text) for text in expected} == expected


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("It costs $1,234,567.50.", "1234567.5"),
        ("The answer is 42!", 42),
        ("Answer:42", 42),
        ("答案是42。", 42),
        ("<answer>42</answer>", 42),
        ("<b>42</b>", 42),
        ("It's 42 - a nice one", 42),
        ("She has 42 (all told)", 42),
        (r"\[ 6 \times 7 = 42 \]", 42),
        (r"x \approx 3.14", "3.14"),
        ("Since 34 + 7 = 41, x = 41", 41),
        ("1. Add them\n- 5", 5),
        ("wait...5", 5),
        ("She has 5 t-shirts", 5),
        (r"\boxed{5-ab}", None),
        ("12 eggs, or 50%", 50),
        ("48/2 = <<48/2=24>>24 clips", 24),
        (r"\boxed{1}, no: $\boxed{-\dfrac{1}{2}}$ after 3 tries", "-1/2"),
        (r"\boxed{\text{about } 1{,}000} in 3", 1000),
        (r"\boxed{\text{The answer is } 5}", 5),
        (r"\boxed{- 5}", -5),
        (r"\fbox{5} in 3", 5),
        (r"7 goes in \boxed{}", 7),
        (r"\boxed{12", 12),
        (r"$\boxed{3}$ or $\boxed{4}$", None),
        (r"\boxed{5!}", None),
        (r"\boxed{2x + 3y = 5}", None),
        (r"\boxed{\text{not } 5}", None),
        (r"2 gives \boxed{x}", None),
        ("She sold 48/2 = <<48/2=24>>24 clips.\n#### 1,072", 1072),
        ("#### 1\n#### 72 clips in 2 months\n#### Notes\nChecked 3 times", 72),
        ("####\n-72.\nChecked 3 times", -72),
        ("#### Step 1\n3 + 4 = 7", 7),
        ("#### 2. Add them\n3 + 4 = 7", 7),
        ("no idea", None),
        pytest.param("9" * 5000, None, id="endless digits"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (None if number is None else Fraction(number))


@pytest.mark.parametrize("answer", [r"2\sqrt{3}", "2^{10}", "5!", "2x + 3y = 5", "2 hours 30 minutes", ["4", "3, 4"]])
def test_an_answer_that_is_not_one_number_is_refused(answer):
    with pytest.raises(InputError, match=r"line 2: the reward final_number .*function of your own"):
        rewards_of(["final_number"], ["answer"]).check(rows_of({"answer": "1"}, {"answer": answer}))


def test_a_worked_solution_serves_as_the_answer():
    assert expected_number("She had 3 and got 4 more. So she has 7 apples.") == 7


def test_only_the_right_value_is_paid():
    rng = random.Random(0)
    rewards = rewards_of(["final_number"], ["answer"])
    wrong_forms = [r"%d\sqrt{%d}", "%d^{%d}", "%d + %d", "%d, %d", r"%d\frac{1}{%d}", r"%d \times %d"]
    for _ in range(200):
        first = rng.randint(2, 99)
        second = rng.randint(2, 99)
        setting = rng.choice(SETTINGS)
        answer = rng.choice([first, second])
        group = [setting % answer, setting % (rng.choice(wrong_forms) % (first, second))]
        assert rewards.score(rows_of({"answer": answer}), finished(group)).tolist() == [[[1, 0]]], group
