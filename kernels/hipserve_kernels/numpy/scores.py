"""What attention's two passes share: which keys a query sees, their scores, and dropout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import Index, chunks, coordinates, extents, part, scalar
from hipserve_kernels.numpy.convert import convert
from hipserve_kernels.numpy.matmul import for_blas
from hipserve_kernels.numpy.memory import Ragged, check_range
from hipserve_kernels.numpy.philox import philox, uniform

CACHED = 2**17  # scores at a time, where whole heads are this small
LARGEST = 2**21  # scores at a time otherwise
ROWS = 128  # queries at a time, so that a band skips most of the keys that it hides
MASK_TILE = 128


def alibi_slopes(heads: int) -> ndarray:
    """A geometric series for the largest power of two of heads, then every other term of that for twice as many."""
    base = 2 ** (heads.bit_length() - 1)
    return np.exp2(-8 / base * np.concatenate([np.arange(1, base + 1), np.arange(heads - base) + 0.5]))


def grouped(x: ndarray, heads: int) -> ndarray:
    """Stack the rows of the query heads that share each of `heads` key or value heads."""
    return x.reshape(len(x), heads, x.shape[1] // heads * x.shape[2], x.shape[3])


def times(x: ndarray, shared: ndarray) -> ndarray:
    """`x @ shared`, where `shared` may have fewer heads."""
    return (grouped(x, shared.shape[1]) @ shared).reshape(*x.shape[:3], shared.shape[3])


class Scores:
    """A tile is an index into [batch, head, query, key], with every key that its queries can see."""

    def __init__(
        self,
        q: ndarray,
        k: ndarray,
        v: ndarray,
        band: Sequence[Any],
        key_length: int,
        scale_value: float,
        dtype: np.dtype,
        ragged: Mapping[str, Ragged] = {},
        **fields: Any,
    ) -> None:
        self.q, self.k, self.v, self.dtype, self.fields = q, k, v, dtype, fields
        self.left, self.right, bottom_right = band
        batches, heads, queries, _ = q.shape
        self.tables = {n: fields[f"page_table_{n}"].reshape(batches, -1) for n in "kv" if f"page_table_{n}" in fields}
        self.dims = batches, heads, queries, key_length
        self.q_lengths = self._lengths("seq_len_q", queries, ragged.get("q"))
        self.k_lengths = self._lengths("seq_len_kv", key_length, ragged.get("k"))
        self.shift = (self.k_lengths - self.q_lengths) * bottom_right
        self.scale = scalar(fields.get("scale"), scale_value)
        self.scale *= scalar(fields.get("descale_q")) * scalar(fields.get("descale_k"))
        self.probability = np.float32(fields.get("dropout_probability", 0))
        self.drops = "dropout_mask" in fields or self.probability > 0
        self.dropout_scale = scalar(fields.get("dropout_scale"), 1 / (1 - float(self.probability)))

    def _lengths(self, name: str, extent: int, ragged: Ragged | None) -> ndarray:
        if name in self.fields:
            check_range(name, self.fields[name], 0, extent)
            return self.fields[name].astype(np.int64).reshape(-1, 1, 1, 1)
        return (ragged.lengths if ragged else np.full(len(self.q), extent)).reshape(-1, 1, 1, 1)

    def heads(self) -> Iterator[tuple[Index, list[Index]]]:
        """Chunks of [batch, head] that hold all the users of their key and value heads, each with its tiles."""
        batches, heads, queries, keys = self.dims
        unit = math.lcm(heads // self.k.shape[1], heads // self.v.shape[1])
        width = max(keys, self.q.shape[3], self.v.shape[3])
        rows = max(1, min(queries, ROWS, LARGEST // (unit * width)))
        cost = width * max(unit * rows, (self.k.shape[3] + self.v.shape[3]) // 4)
        for batch, units in chunks((batches, heads // unit), CACHED // cost):
            index = batch, slice(units.start * unit, units.stop * unit)
            yield index, [(*index, cut, self._visible(batch, cut)) for (cut,) in chunks([queries], rows)]

    def _visible(self, batch: slice, queries: slice) -> slice:
        shift, last = self.shift[batch], int(self.k_lengths[batch].max())
        if self.right is not None:
            last = max(0, min(last, queries.stop + int(shift.max()) + self.right))
        first = 0 if self.left is None else max(0, queries.start + int(shift.min()) - self.left)
        return slice(min(first, last), last)

    def shared(self, array: ndarray, index: Index) -> Index:
        """The chunk of keys or values that a chunk of query heads uses."""
        ratio = self.dims[1] // array.shape[1]
        return index[0], slice(index[1].start // ratio, index[1].stop // ratio)

    def keys(self, name: str, index: Index) -> ndarray:
        """The rows of `k` or `v` for a chunk of heads, out of their pages if they have any."""
        array = getattr(self, name)
        batch, heads = self.shared(array, index)
        lengths = self.k_lengths[batch]
        longest = int(lengths.max())
        if name not in self.tables:
            return self._cleared(array[batch, heads, :longest], 0, lengths)
        page, slot = np.divmod(np.arange(longest), array.shape[2])
        blocks = np.where(np.arange(longest) < lengths.reshape(-1, 1), self.tables[name][batch][:, page], 0)
        check_range(f"page_table_{name}", blocks, 0, len(array) - 1)
        return self._cleared(array[blocks, heads, slot].swapaxes(1, 2), 0, lengths)

    def queries(self, array: ndarray, tile: Index) -> ndarray:
        """The rows of a tensor that has one for each query."""
        return self._cleared(array[tile[:3]], tile[2].start, self.q_lengths[tile[0]])

    def _cleared(self, rows: ndarray, first: int, lengths: ndarray) -> ndarray:
        """Padding may hold anything, and a weight of zero would not cancel a NaN."""
        rows, end = for_blas(rows, self.dtype), first + rows.shape[2]
        return rows if lengths.min() >= end else np.where(np.arange(first, end)[:, None] < lengths, rows, 0)

    def compute(self, q: ndarray, k: ndarray, tile: Index) -> ndarray:
        """The scaled and biased scores, with minus infinity where a key is hidden."""
        scores = times(q * self.scale, k[:, :, tile[3]].mT)
        _, head, i, j = coordinates(tile)
        if "attn_mask" in self.fields:
            scores += convert(self.window(self.fields["attn_mask"], tile), self.dtype)
        if self.fields.get("alibi_mask"):
            scores += (j - i).astype(self.dtype) * alibi_slopes(self.dims[1]).astype(self.dtype)[head]
        if "block_mask" in self.fields:
            codes = self.fields["block_mask"][tile[:2]][:, :, i[0, 0] // MASK_TILE, j[0, 0] // (8 * MASK_TILE)]
            bits = codes >> (j // MASK_TILE % 8).astype(np.uint8)
            np.copyto(scores, -np.inf, where=bits & 1 == 0)
        # Each query sees one run of keys. Only the columns between the earliest and the latest edge need a mask.
        batch, diagonal = tile[0], i + self.shift[tile[0]]
        end = np.where(i < self.q_lengths[batch], self.k_lengths[batch], 0)
        if self.right is not None:
            end = np.minimum(end, diagonal + 1 + self.right)
        edge = max(0, int(end.min()) - tile[3].start)
        np.copyto(scores[..., edge:], -np.inf, where=j[..., edge:] >= end)
        if self.left is not None:
            start = diagonal - self.left
            edge = max(0, int(start.max()) - tile[3].start)
            np.copyto(scores[..., :edge], -np.inf, where=j[..., :edge] < start)
        return scores

    @staticmethod
    def window(array: ndarray, tile: Index) -> ndarray:
        """The part of a tensor that broadcasts to the scores, which is empty for a tile with no keys."""
        return part(np.atleast_1d(array), tile)[..., : extents(tile)[3]]

    def keep(self, tile: Index) -> ndarray:
        """The dropout mask: the one given, or else drawn with one Philox counter for every four keys."""
        if "dropout_mask" in self.fields:
            return convert(self.window(self.fields["dropout_mask"], tile), self.dtype)
        keep = np.ones(extents(tile), bool)
        if self.probability > 0 and keep.size:
            seed, offset = (int(self.fields[name].item()) for name in ("seed", "offset"))
            for rows in chunks(keep.shape[:3], 2**15 // keep.shape[3]):
                batch, head, i = (at[..., None] + cut.start for at, cut in zip(coordinates(rows), tile, strict=False))
                fours = np.arange(tile[3].start // 4, (tile[3].stop + 3) // 4)
                words = philox(seed + (offset >> 32), fours, i, batch * self.dims[1] + head, offset)
                drawn = uniform(np.stack(words, -1)).reshape(*extents(rows), -1)
                keep[rows] = drawn[..., tile[3].start % 4 :][..., : keep.shape[3]] >= self.probability
        return keep
