import numpy as np

def supports(variant: str, /) -> bool: ...
def run(
    variant: str,
    kernel: str,
    threads: int,
    members: int,
    parts: int,
    drop_missing: bool,
    in_floats: bool,
    arrays: dict[str, np.ndarray | None],
    /,
) -> None: ...
