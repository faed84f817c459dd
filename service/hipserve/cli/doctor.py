"""`hipserve doctor`."""

import dataclasses
import platform
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import hipserve
from hipserve.cli.common import Json, report
from hipserve.cli.serve import settings_from_variables
from hipserve.settings import GIB, Settings, default_cache_dir, named


def doctor(
    device: Annotated[list[str] | None, typer.Option(help="As for serve; by default HIPSERVE_DEVICE or auto.")] = None,
    cache_dir: Annotated[Path | None, typer.Option(envvar="HIPSERVE_CACHE_DIR", help="The cache to check.")] = None,
    as_json: Json = False,
) -> None:
    """Check this node, and say how to fix what is wrong.

    It checks the driver, the libraries, the devices, the cache and the engine plugins.
    """
    from hipserve.engines import EngineManager
    from hipserve.runtime.diagnosis import Finding, attempt, examine

    settings = dataclasses.replace(settings_from_variables(), cache_dir=cache_dir)
    manager = EngineManager.default()
    findings = [
        Finding("hipserve", "ok", f"{hipserve.__version__}, Python {platform.python_version()}, {platform.platform()}"),
        *examine(",".join(device).split(",") if device else settings.device),
        attempt("cache", partial(check_cache, settings)),
        Finding("engines", "ok", ", ".join(engine.name for engine in manager.engines)),
        *(
            Finding(f"plugin {name}", "warning", f"it did not load ({reason}); repair or uninstall its package")
            for name, reason in manager.failures.items()
        ),
    ]
    report([finding._asdict() for finding in findings], as_json)
    raise typer.Exit(int(any(finding.result == "error" for finding in findings)))


def check_cache(settings: Settings) -> str:
    from hipserve.compiler.disk_cache import DiskCache
    from hipserve.runtime.diagnosis import Doubt

    folder = settings.cache_dir or default_cache_dir()
    DiskCache(folder, settings.disk_cache_bytes).open()
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        raise Doubt(
            f"{folder} cannot be written ({error.strerror}), so new plans are compiled again after each restart; "
            f"make it writable, or choose another with {named('cache_dir')}"
        ) from None
    return f"{folder}, {shutil.disk_usage(folder).free / GIB:.1f} GiB free"
