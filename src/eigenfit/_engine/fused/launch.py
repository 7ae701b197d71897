"""Composing a kernel's source for the arrays at hand, and sharing its work among threads."""

import math
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, Self, cast

from eigenfit._engine.backend import Array, DType, backend_of, leaves, tree_map
from eigenfit._engine.backend.kernels import Fusing
from eigenfit._engine.primitives.blocks import Block

C_TYPES = {"float64": "double", "float32": "float", "int32": "int", "int64": "long long"}
# A warp has a square patch of a tile, of this order, and a block has up to this many warps.
WARP = 32
PATCH_ORDER = 16
WARPS = 8
MAX_TILE_COLUMNS = WARPS * PATCH_ORDER
# A launch has this many blocks for each multiprocessor, which evens out their speeds.
BLOCKS_PER_PROCESSOR = 4
# With this many tiles for each strip of columns, a block writes a tenth of what it reads.
MIN_TILES_PER_STRIP = 32
# With more than this many, the rounding of its sums would build up.
MAX_TILES_PER_STRIP = 512
# The blocks' sums are added this many at a time, and then those.
PARTS_AT_ONCE = 32


def fusing(array: Array) -> Fusing:
    return cast(Fusing, backend_of(array))


def is_plain(block: Block) -> bool:
    """Whether it holds floats, which reading would only cast, weight or join."""
    xp = backend_of(block.x).xp
    reading = block.reading
    if reading and (reading.drop_missing or reading.steps):
        return False
    floats = all(array.dtype in (xp.float32, xp.float64) for array in block.values)
    is_one_batch = len({array.shape[:-2] for array in leaves(block[:4])}) == 1
    return floats and is_one_batch and 0 not in block.x.shape and block.row_scaling is None


def is_in_doubles(block: Block) -> bool:
    return bool(block.dtype == backend_of(block.x).widest_float)


def uses_tensor_cores(block: Block) -> bool:
    return is_in_doubles(block) and fusing(block.x).has_tensor_cores


def joins_y(block: Block) -> bool:
    return block.reading is not None and block.reading.join_y


def is_thin_matrix(block: Block, *others: Any) -> bool:
    """Whether it is one problem that fits a tile, with y kept apart."""
    is_one = all(array.ndim == 2 for array in leaves((block.x, *others)))
    is_thin = block.x.shape[-1] <= MAX_TILE_COLUMNS
    return is_plain(block) and is_one and is_thin and not joins_y(block)


def is_of_width(rows: Any, columns: int) -> bool:
    """Whether these arrays are rows with a value for each column, which need no broadcasting."""
    return all(row.shape[-2:] == (1, columns) for row in leaves(rows))


def joined_columns(block: Block) -> int:
    """Those of [x, y]."""
    return sum(part.shape[-1] for part in block.values)


def variables(block: Block) -> int:
    """The columns of x once it is read."""
    return joined_columns(block) if joins_y(block) else block.x.shape[-1]


def may_copy(block: Block) -> bool:
    """Whether it is one block, and not all of a source's rows that are many blocks long."""
    backend = backend_of(block.x)
    return bool(block.x.shape[-2] <= backend.block_rows(block.x, 2 * block.x.shape[-1]))


def in_type(arrays: Any, dtype: DType) -> Any:
    return tree_map(lambda array: backend_of(array).cast(array, dtype), arrays)


@cache
def _source(settings: str, *names: str) -> str:
    folder = files(__package__) / "cuda"
    return settings + "".join((folder / name).read_text("utf-8") for name in names)


def _typedefs(block: Block, **others: DType) -> str:
    backend = backend_of(block.x)
    types = {"X": block.x.dtype, "Y": block.values[-1].dtype, **others}
    names = {name: C_TYPES[backend.numpy_type(dtype).name] for name, dtype in types.items()}
    return "".join(f"typedef {kind} {name};\n" for name, kind in names.items())


def _defines(**constants: int) -> str:
    return "".join(f"#define {name} {int(value)}\n" for name, value in constants.items())


def _rows(block: Block) -> tuple[Any, ...]:
    return block.x, block.y, in_type(block.weights, backend_of(block.x).widest_float)


def launch_each(
    name: str, items: int, block: Block, *args: Any, share: int = 0, **types: DType
) -> None:
    """A kernel with a thread for each of so many `items`. Its first arguments are the rows."""
    threads = WARP * WARPS
    settings = _typedefs(block, **types) + _defines(SHARE=share)
    source = _source(settings, "matrix.cuh", f"{name}.cu")
    if items:
        fusing(block.x).launch(source, name, -(-items // threads), threads, *_rows(block), *args)


class Tiling(NamedTuple):
    """How a kernel that reads tiles shares out a block: see `cuda/tiles.cuh`."""

    block: Block
    strips: int
    groups: int
    parts: int
    """The blocks of threads for each member of the batch."""

    @classmethod
    def of(cls, block: Block, columns: int) -> Self:
        """For tiles with at least so many `columns`."""
        *batch, rows, _ = block.x.shape
        strips = -(-columns // PATCH_ORDER)
        groups = WARPS // strips
        filling = BLOCKS_PER_PROCESSOR * fusing(block.x).processors // math.prod(batch)
        tiles_per_strip = rows / (PATCH_ORDER * groups * strips)
        fewest = math.ceil(tiles_per_strip / MAX_TILES_PER_STRIP)
        worthwhile = int(tiles_per_strip / MIN_TILES_PER_STRIP)
        return cls(block, strips, groups, max(fewest, min(filling, worthwhile)))

    @property
    def slices(self) -> int:
        """How many threads have the same column, when each takes one of a tile's."""
        return self.parts * self.groups * WARP // PATCH_ORDER

    def launch(self, name: str, *args: Any) -> None:
        block = self.block
        device = fusing(block.x)
        settings = _typedefs(block, T=block.dtype) + _defines(
            STRIPS=self.strips,
            GROUPS=self.groups,
            TENSOR_CORES=uses_tensor_cores(block),
        )
        source = _source(settings, "matrix.cuh", "tiles.cuh", f"{name}.cu")
        blocks = math.prod(block.x.shape[:-2]) * self.parts
        threads = WARP * self.strips * self.groups
        device.launch(source, name, blocks, threads, *_rows(block), self.parts, *args)


def sums_of_segments(
    block: Block,
    count: int,
    edges: Any = None,
    picks: Any = None,
    factors: Any = None,
    words: int = 1,
) -> Array:
    """(`count`, `words`, columns): see `cuda/segments.cu`."""
    backend = backend_of(block.x)
    out = backend.empty((count, words, joined_columns(block)), backend.widest_float)
    pick = backend.xp.int64 if picks is None else picks.dtype
    factor = out.dtype if factors is None else factors.dtype
    lists = (edges, picks, factors)
    launch_each("segments", count * out.shape[-1], block, *lists, out, Pick=pick, Factor=factor)
    return out


def added_parts(parts: Array, members: int = 1, words: int = 1) -> Array:
    """The sum of each member's equal share of the parts, in a fixed order.

    Each part is flattened, and the result is (members, words, columns).
    """
    reshape = backend_of(parts).xp.reshape
    rows = reshape(parts, (parts.shape[0], -1))
    run = math.gcd(rows.shape[0] // members, PARTS_AT_ONCE)
    runs = sums_of_segments(Block(rows), rows.shape[0] // run, words=words)
    return sums_of_segments(Block(reshape(runs, (-1, rows.shape[1]))), members, words=words)
