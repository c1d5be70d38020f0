"""Makes docs/images/report.png from a fine-tune of distilgpt2 in which one layer is damaged.

Run by `make report-picture`. Downloads 350 MB. The run is kept in target/picture, and used again.
"""

import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from PIL import Image

from tallyboard.training import Monitor

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support.browser import chromium, opened_report  # noqa: E402

MODEL = "distilbert/distilgpt2"
STEPS, BREAKS_AT, BATCH, LENGTH = 61, 36, 4, 32


def fine_tune(log_dir: Path) -> None:
    """On the text of Python's `help`. One channel of one layer is multiplied in mid-run."""
    torch.manual_seed(0)
    text = " ".join(" ".join(topics.values()).split())[:60_000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    held_out, *batches = rows[torch.randperm(len(rows))].split(BATCH)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    with Monitor(log_dir, model, optimizer, summary_interval=1, distribution_interval=4) as monitor:
        for step, batch in enumerate(batches[:STEPS]):
            if step == BREAKS_AT:
                model.transformer.h[3].mlp.c_proj.weight.data[:, 17] *= 1000
            optimizer.zero_grad()
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})
            if step % 10 == 0:
                with torch.no_grad():
                    loss = model.eval()(held_out, labels=held_out).loss
                monitor.on_validation_end(step, {"loss": loss})
                model.train()


def photograph(report: Path, out: Path) -> None:
    """The first screen of a tall window. A palette makes the file a third of the size."""
    with chromium() as browser, opened_report(browser, report, 1200, 1210) as page:
        page.screenshot(path=out)
    Image.open(out).convert("RGB").quantize(256, kmeans=1).save(out, optimize=True)


if __name__ == "__main__":
    log_dir = ROOT / "target" / "picture" / "distilgpt2"
    if not log_dir.exists():
        fine_tune(unfinished := log_dir.with_name(f"unfinished-{time.time_ns()}"))
        unfinished.rename(log_dir)
    report = log_dir.with_suffix(".html")
    subprocess.run([sys.executable, "-m", "tallyboard", "report", log_dir, report], check=True)
    photograph(report, ROOT / "docs" / "images" / "report.png")
