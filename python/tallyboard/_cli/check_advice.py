"""What `tallyboard check` says about each problem, the gravest first.

TensorBoard has two readers. The fast one is the default for local directories, and the Python one
serves `--load_fast=false` and most URLs.
"""

from typing import Literal, NamedTuple


class Advice(NamedTuple):
    """An error means unreadable data, a warning hidden data, and a note something ordinary."""

    level: Literal["error", "warning", "note"]
    effect: str
    remedy: str


REWRITE = "tallyboard rewrite DIR NEW"
_EXPORT = "`tallyboard export --superseded` gives all points so far."

ADVICE = {
    "Inaccessible": Advice(
        "error", "A file cannot be read.", "Check its permissions, and the disk or connection."
    ),
    "OtherFormat": Advice(
        "error",
        "A file has another format. TensorBoard shows nothing of it.",
        "Do as its line says, and move it out of the directory.",
    ),
    "Damage": Advice(
        "error",
        "Data is damaged. TensorBoard can lose the rest of the file, or stop loading other runs.",
        f"`{REWRITE}` copies all that is intact. If a file is not an event file, take 'tfevents' "
        "out of its name.",
    ),
    "NanTime": Advice(
        "error",
        "A wall time is NaN. TensorBoard's fast reader loses the rest of the file.",
        f"`{REWRITE}` gives such an event the time of the one before.",
    ),
    "InfTime": Advice(
        "warning",
        "A wall time is infinite. TensorBoard's fast reader drops the event.",
        f"`{REWRITE}` gives such an event the time of the one before.",
    ),
    "Misordered": Advice(
        "warning",
        "A newer file's name sorts first, so TensorBoard takes the older file for a restart.",
        f"`{REWRITE}` joins the files in the right order.",
    ),
    "Copy": Advice(
        "warning",
        "A file is a copy of another, or of its start. TensorBoard takes it for a restart, and "
        "can hide the later points.",
        "Move the copy out of the directory.",
    ),
    "Overlapping": Advice(
        "warning",
        "Two files of a run were written at once. If they share a tag, TensorBoard's fast reader "
        "takes the second for a restart. While its Python reader watches, it never goes back to "
        "the first.",
        f"Give each writer its own directory. `{REWRITE}` merges the files by wall time.",
    ),
    "NoVersion": Advice(
        "warning",
        "A file has no version 2 header. TensorBoard's Python readers then take any lower step, "
        "even of another tag, for a restart.",
        f"`{REWRITE}` adds the header.",
    ),
    "StepsStartAgain": Advice(
        "warning",
        "A step goes so far back that most of a tag's points count as superseded. TensorBoard's "
        "fast reader drops them, and so do `export` and `rewrite` without `--superseded`.",
        "Log a step that always grows, also across epochs, and give each new training a directory "
        f"of its own. {_EXPORT}",
    ),
    "StepGoesBack": Advice(
        "warning",
        "A step goes back, or a later file logs it again, with no purge marker. TensorBoard's "
        "fast reader drops the earlier points from that step on, and its Python reader draws "
        "both.",
        f"After a restart, pass `purge_step` to the writer; `{REWRITE}` leaves out the replaced "
        f"points. Otherwise log a step that always grows. {_EXPORT}",
    ),
    "StepsInterleave": Advice(
        "warning",
        "A step goes back with no restart, as when several workers log one tag. TensorBoard's "
        "fast reader drops the earlier points from that step on.",
        "Give each writer its own directory or tags. `tallyboard export` gives all points so far.",
    ),
    "LoneMarker": Advice(
        "warning",
        "TensorBoard's Python reader ignores a run's first purge marker, so it still draws the "
        "points that the restart replaced.",
        f"`{REWRITE}` leaves them out.",
    ),
    "StepRepeats": Advice(
        "warning",
        "A step is repeated. TensorBoard's fast reader keeps only the last point at each step.",
        "Pass a new `global_step` with each point. `tallyboard export` gives all points so far.",
    ),
    "MixedKinds": Advice(
        "warning",
        "A tag has more than one kind of data. TensorBoard shows only the first, or fails.",
        "Log each kind under a tag of its own.",
    ),
    "Hidden": Advice(
        "warning",
        "A tag's first value is empty, or is a tensor with no metadata. TensorBoard hides the tag.",
        f"Write the metadata with the first value. If a later one has it, `{REWRITE}` moves it.",
    ),
    "WideScalar": Advice(
        "warning",
        "A scalar is a tensor other than a float32 of rank 0. TensorBoard's fast reader drops it.",
        "Start TensorBoard with `--load_fast=false`, or log without `double_precision`.",
    ),
    "UndrawableHistogram": Advice(
        "warning",
        "A histogram has a bound that is NaN or too large for float32. One infinite bound blanks "
        "the tag's chart at every step.",
        "Log with tallyboard's `add_histogram`, which leaves such values out. "
        "`tallyboard.reader.histograms` reads the steps so far.",
    ),
    "Experiments": Advice(
        "warning",
        "Runs name different hyperparameters. TensorBoard shows the columns of one run only.",
        f"`{REWRITE}` with `--drop _hparams_/experiment` makes it list those of all runs.",
    ),
    "Sampled": Advice(
        "note",
        "A tag has more points than TensorBoard keeps by default, so it shows a sample.",
        "Start TensorBoard with larger limits, such as "
        "`--samples_per_plugin scalars=100000,histograms=1000,images=100`.",
    ),
    "TornTail": Advice(
        "note",
        "A file ends in an unfinished record. That is normal while it is written, or after a kill.",
        "None is needed. All records before it are read.",
    ),
}

# The remedies that differ where `rewrite` needs `--superseded`, or it would lose most of a curve.
KEEPING_SUPERSEDED = {
    "Misordered": "Rename the files, so that they sort in the order in which they were written.",
    "Overlapping": f"Give each writer its own directory. {_EXPORT}",
    "StepGoesBack": "After a restart, pass `purge_step` to the writer. Otherwise log a step that "
    f"always grows. {_EXPORT}",
    "LoneMarker": "Log with tallyboard's writer, which writes the marker twice.",
}
