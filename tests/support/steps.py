"""Logs numbered points and reads their numbers back, to show that none is lost or doubled."""

from support.events import read_scalars


def log_steps(writer, steps, tag="x"):
    for step in steps:
        writer.add_scalar(tag, float(step), step)


def read_steps(directory, tag="x", torn_tail=False):
    points = read_scalars(directory, tag, torn_tail)
    assert all(step == value for step, value in points)
    return [step for step, _ in points]


def try_steps(writer, steps, tag="x"):
    """Logs through storage errors. Returns the steps whose call returned, and the errors."""
    returned, errors = [], []
    for step in steps:
        try:
            log_steps(writer, [step], tag)
        except OSError as error:
            errors.append(error)
        else:
            returned.append(step)
    return returned, errors
