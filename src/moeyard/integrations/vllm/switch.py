"""What MOEYARD_VLLM asks for, and whether the installed vLLM can give it. Nothing here imports vLLM."""

import importlib.metadata

from moeyard.runtime import settings

PARTS = ("experts", "attention", "linear", "dispatch", "layers")
_UNDER_LAYERS = {"experts", "attention", "linear"}  # they hold its weights and its cache
SUPPORTED_RELEASE = "0.35"


def parts() -> tuple[str, ...]:
    """Those that are on."""
    return parse_parts(settings.vllm_switch(), "MOEYARD_VLLM")


def parse_parts(text: str, source: str) -> tuple[str, ...]:
    named = {item.strip().lower() for item in text.split(",")} - {""}
    if named <= {"0"}:
        return ()
    if named == {"1"}:
        return PARTS
    if "layers" in named:
        named |= _UNDER_LAYERS
    if unknown := named - set(PARTS):
        raise ValueError(f"{source} has {min(unknown)!r}; it takes 1, 0, or a list of {', '.join(PARTS)}")
    return tuple(part for part in PARTS if part in named)


def check_version() -> None:
    if reason := _why_unsupported(_installed_version()):
        raise RuntimeError(f"MOEYARD_VLLM is set, but {reason}. Install that, or unset the variable")


def why_unusable() -> str | None:
    if reason := _why_unsupported(_installed_version()):
        return reason
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="moeyard"):
        return "moeyard is not installed as a package, so vLLM cannot find it"
    return None if settings.vllm_may_load("moeyard") else "VLLM_PLUGINS does not list moeyard"


def describe_engine() -> dict[str, str | None]:
    """For `moeyard doctor`."""
    version, reason = _installed_version(), why_unusable()
    try:
        turned_on = ", ".join(parts()) or "none; set MOEYARD_VLLM=1"
    except ValueError as error:
        turned_on = str(error)
    return {"version": version, "plugin": f"not usable: {reason}" if reason else "usable", "parts": turned_on}


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def _why_unsupported(version: str | None) -> str | None:
    if version is None:
        return "vLLM is not installed"
    if version.split(".")[:2] != SUPPORTED_RELEASE.split("."):
        return f"this is vLLM {version}, and the plugin serves vLLM {SUPPORTED_RELEASE}"
    return None
