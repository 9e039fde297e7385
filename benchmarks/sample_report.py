"""Writes results/sample/ and the README's screenshot, from the README's search. Needs Chromium.

The sample is the report as drawn, without its scripts: a real one inlines 5 MB of plotly.js.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from browser import BROWSER, browse

from autopar.files import write_atomically

ROOT = Path(__file__).resolve().parent.parent
SEARCH = (
    "tune hf:benchmarks/configs/llama-3-8b.json --batch 512 --seq 4096 "
    "--cluster 64xh100 --precision bf16 --memory 40GiB"
)
STILL_STYLE = (
    "<style>.plot svg { position: absolute } .modebar { display: none } "
    ".pair > * { min-width: 0 } .plot { overflow: auto hidden }</style>"
)
NOTICE = '<p class="note">A still copy. In your own report, plots zoom and plans can be chosen.</p>'


def in_either_theme(page):
    """Plots were drawn in the light theme's colours. Naming those lets them follow the system's."""
    light = re.search(r"(?s):root \{(.*?)\}", page)[1]
    for name, digits in re.findall(r"(--[\w-]+): #(\w+)", light):
        channels = bytes.fromhex(digits if len(digits) == 6 else re.sub(r"(.)", r"\1\1", digits))
        page = page.replace(f"rgb({', '.join(map(str, channels))})", f"var({name})")
    return page


def main():
    if BROWSER is None:
        raise SystemExit("Install Chromium first.")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "benchmarks").symlink_to(ROOT / "benchmarks")  # So that paths stay relative.
        subprocess.run([sys.executable, "-m", "autopar", *SEARCH.split()], cwd=scratch, check=True)
        (report,) = Path(scratch).glob("results/*/report.html")
        browse(report, f"--screenshot={ROOT / 'docs' / 'report.png'}", height=1500)
        still = re.sub(r"(?s)<script\b.*?</script>", "", browse(report, "--dump-dom"))
        still = still.replace("</head>", STILL_STYLE + "</head>").replace(
            "<body>", "<body>" + NOTICE
        )
        write_atomically(ROOT / "results" / "sample" / "report.html", in_either_theme(still))
        summary = report.with_name("summary.json").read_text()
        write_atomically(ROOT / "results" / "sample" / "summary.json", summary)


if __name__ == "__main__":
    main()
