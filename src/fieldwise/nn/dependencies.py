"""The check for PyTorch, which is an optional dependency."""


def require_torch() -> None:
    """Import PyTorch, or say how to install it."""
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"fieldwise.nn needs PyTorch ({error}): pip install 'fieldwise[torch]'", name=error.name
        ) from None
