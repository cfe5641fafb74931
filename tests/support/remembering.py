"""Spares the tests from repeating the self-check, which is a third of a tiny run."""


def remembering(choose_execution, executions):
    """`choose_execution`, with its results kept in `methods`. A refusal is found anew each time."""

    def choose(config, layout, request):
        key = type(config), config.to_json_string(), repr(layout), request
        if key not in executions:
            executions[key] = choose_execution(config, layout, request)
        return executions[key]

    return choose
