"""Spares the tests from repeating the self-check, which is a third of a tiny run."""


def remembering(check, results):
    """`choose_execution` or `choose_decoding`, with its answers kept in `results`. A refusal is found anew."""

    def choose(config, *others):
        *layout, request = others
        key = type(config), config.to_json_string(), repr(layout), request
        if key not in results:
            results[key] = check(config, *others)
        return results[key]

    return choose
