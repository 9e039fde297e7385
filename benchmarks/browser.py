"""Opens a page in headless Chromium, with no network."""

import os
import shutil
import subprocess
import tempfile

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--headless",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--virtual-time-budget=20000",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


def browse(page, action, height=1000, width=1400, dark=False):
    """What Chromium prints for an action such as --dump-dom, once the page's scripts have run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*_FLAGS, f"--user-data-dir={profile}", f"--window-size={width},{height}"]
        flags.append(f"--blink-settings=preferredColorScheme={0 if dark else 1}")
        command = [BROWSER, *flags, action, page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
