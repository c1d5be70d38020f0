"""Times both paths for a GPU's tensors beside torch's writer, `torch.histc` and a plain read.

Needs only torch, numpy and tensorboard beside tallyboard. With BENCH_TINY, a CPU will do.
"""

import statistics
import sys
import tempfile
import warnings
from functools import partial

import torch
from torch.utils import tensorboard

import tallyboard
from tallyboard._histogram import bins, device
from tallyboard._histogram.late_numbers import LateNumbers

from harness.scale import TINY, scaled
from harness.turns import in_turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = scaled((1 << 24, 1 << 28), (1 << 10,))
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
# torch's writer takes seconds for more than this.
MOST_FOR_TORCH = 1 << 24
# Work that does not wait is queued this often, so that the time is the device's and not a launch's.
QUEUED = scaled(10, 1)
TARGET = 0.5


def medians(contenders, rounds):
    """Milliseconds from an idle device to an idle device."""

    def finished(work):
        work()
        torch.get_device_module(DEVICE).synchronize()

    timed = {name: partial(finished, work) for name, work in contenders.items()}
    seconds = in_turns(timed, scaled(rounds, 1))
    return {name: statistics.median(times) * 1e3 for name, times in seconds.items()}


def queued(work, *arguments):
    return lambda: [work(*arguments) for _ in range(QUEUED)]


def submit(tensors, rule, on_device=True):
    reducer = device.backend(on_device)()
    reducer.submit({name: (tensor, rule) for name, tensor in tensors.items()})
    return reducer


def print_row(*cells):
    texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def one_tensor(writers, name, values, given):
    on_the_device = {
        "read": queued(torch.amax, values.view(torch.int32)),
        "kernel": queued(submit, {name: values}, bins.rule(given)),
        # `histc` takes no narrower float on CUDA. With its range given, it reads once.
        "histc": queued(lambda: torch.histc(values.float(), 128, -6, 6)),
    }
    ms = {each: time / QUEUED for each, time in medians(on_the_device, 7).items()}
    calls = {each: partial(w.add_histogram, "x", values, 0, given) for each, w in writers.items()}
    if values.numel() > MOST_FOR_TORCH or values.element_size() == 1:
        del calls["torch"]
    ms |= medians(calls, 3)
    share = ms["read"] / ms["kernel"]
    # Fitted bins read the tensor twice, so the target is not theirs.
    verdict = f"{share:.2f}{', missed' if share < TARGET and not isinstance(given, int) else ''}"
    whole_calls = [ms.get(each, "") for each in writers]
    print_row(name, ms["read"], ms["kernel"], verdict, ms["histc"], *whole_calls)


def single_tensors(writers):
    title = f"One tensor, in ms. The target is {TARGET} of the read's speed, for each read."
    calls = [f"`add_histogram`, {name}" for name in writers]
    print_header(title, "Work", "Read", "Kernel", "Of the read's speed", "`torch.histc`", *calls)
    edges = (torch.arange(129, dtype=torch.float64) * (12 / 128) - 6).tolist()
    rules = {"default edges": "tensorflow", "128 given bins": edges, "128 fitted bins": 128}
    for size in SIZES:
        normal = torch.randn(size, device=DEVICE)
        for data, source in {"normal": normal, "half zero": normal.relu()}.items():
            for kind in DTYPES:
                values = source.to(kind)
                for rule, given in rules.items():
                    dtype = str(kind).removeprefix("torch.")
                    one_tensor(writers, f"{size:,} {dtype}, {data}, {rule}", values, given)


def whole_model(writers):
    width = scaled(768, 4)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes += [(3 * width,), (4 * width,), *[(width,)] * 6]
    shapes = [*shapes * 12, (scaled(50257, 9), width), (1024, width)]
    model = {f"p{n}": torch.randn(shape, device=DEVICE) for n, shape in enumerate(shapes)}
    print_header(f"{len(model)} tensors of GPT-2's shapes, in ms.", "Work", *writers)
    for given in ("tensorflow", 128):
        calls = {
            name: partial(writer.add_histograms, model, 0, given)
            for name, writer in writers.items()
            if name != "torch"
        }
        loop = partial(writers["torch"].add_histogram, global_step=0, bins=given)
        calls["torch"] = lambda loop=loop: [loop(*entry) for entry in model.items()]
        print_row(f"Histograms, bins={given!r}", *medians(calls, 3).values())
    calls = {
        on_device: lambda on_device=on_device: submit(model, bins.STATISTICS, on_device).outcomes()
        for on_device in (True, False)
    }
    print_row("Statistics alone", *medians(calls, 7).values(), "")


def metrics():
    late, loss, steps = LateNumbers(), torch.ones((), device=DEVICE), scaled(1000, 10)
    contenders = {
        "read late": lambda: [(late.put("loss", loss), late.ready()) for _ in range(steps)],
        "`item()`": lambda: [loss.item() for _ in range(steps)],
    }
    print_header("A metric on an idle device, in µs a step.", *contenders)
    print_row(*(ms * 1e3 / steps for ms in medians(contenders, 7).values()))


def main():
    if DEVICE == "cpu" and not TINY:
        sys.exit("torch sees no GPU")
    # A fallback to torch operations must not pass for the kernel.
    warnings.simplefilter("error", tallyboard.TallyboardWarning)
    torch.manual_seed(0)
    if DEVICE == "cuda":
        import triton

        versions = f"torch {torch.__version__}, Triton {triton.__version__}"
        print(f"{torch.cuda.get_device_name()}; {versions}")
    with (
        tempfile.TemporaryDirectory() as directory,
        tallyboard.SummaryWriter(f"{directory}/device", on_device=True) as on_device,
        tallyboard.SummaryWriter(f"{directory}/default") as default,
        tensorboard.SummaryWriter(f"{directory}/torch") as theirs,
    ):
        writers = {"`on_device=True`": on_device, "default": default, "torch": theirs}
        single_tensors(writers)
        whole_model(writers)
    metrics()


if __name__ == "__main__":
    main()
