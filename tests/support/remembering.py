"""Spares the tests from repeating the self-check, which is a third of a tiny run."""


def remembering(choose_method, methods):
    """`choose_method`, with its results kept in `methods`. A refusal is found anew each time."""

    def choose(config, layout, request):
        key = type(config), config.to_json_string(), repr(layout), request
        if key not in methods:
            methods[key] = choose_method(config, layout, request)
        return methods[key]

    return choose
