"""A count that moves whenever this process gets any work done. From it, a slow run can be told from a hung one."""

beats = 0


def beat() -> None:
    global beats
    beats += 1  # threads may lose a beat between them, but the count still moves
