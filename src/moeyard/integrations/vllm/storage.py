"""How a checkpoint stores one layer's weight, and which activations we multiply it by."""

from typing import NamedTuple

from moeyard.formats.elements import INT4
from moeyard.formats.numbers import ALL_FORMATS, Format, partners_of

# Up to this many rows for a matrix or an expert, reading the weights takes the time. Rounding the
# activations to fp8 would then only add a launch.
MOST_16_BIT_ROWS = 64
SHAPE_NAME = "weight_shape"  # compressed-tensors stores one beside each INT4 matrix
# What fp8 weights take above that many rows, by their format and what the model allows. A scale for each
# token is finer than one for all.
_FOR_MANY_ROWS = {
    ("fp8_block", "fp8_group"): "fp8_group",
    ("fp8_group", "fp8_group"): "fp8_group",
    ("fp8_row", "fp8_tensor"): "fp8_row",
}


class Scheme(NamedTuple):
    format: str  # a record's key
    activations: str | None  # what the model allows: "fp8_row", "fp8_group", "fp8_tensor", "other" or None
    online_rule: str | None = None  # with one, the checkpoint has 16-bit weights, which we quantize
    data_name: str = "weight"
    scale_name: str = "weight_scale"
    is_per_tensor: bool = False  # all rows of a matrix have one stored scale
    global_scale_name: str | None = None
    global_scale_divides: bool = False
    input_scale_name: str | None = None  # it must load, but only serves a rounding that we do not make
    batch_invariant: bool = False

    @property
    def record(self) -> Format:
        return ALL_FORMATS[self.format]

    @property
    def is_stored_quantized(self) -> bool:
        return self.record.scale is not None and self.online_rule is None

    @property
    def scalar_names(self) -> list[str]:
        """The tensors of which we keep one number for each of the checkpoint's matrices."""
        names = [self.scale_name] * self.is_per_tensor + [SHAPE_NAME] * (self.record.element is INT4)
        return names + [name for name in (self.global_scale_name, self.input_scale_name) if name]

    def activation_format(self, rows: int) -> str | None:
        """For a matrix or an expert with so many rows. None is 16 bits, the most exact."""
        if self.activations == "fp8_row" and "fp8_row" in partners_of(self.record):
            return "fp8_row"
        if rows <= MOST_16_BIT_ROWS or self.batch_invariant:
            return None
        return _FOR_MANY_ROWS.get((self.format, self.activations or ""))

    @property
    def activation_formats(self) -> tuple[str | None, str | None]:
        """For few rows, and for many."""
        return self.activation_format(1), self.activation_format(MOST_16_BIT_ROWS + 1)

    def __str__(self) -> str:
        few, many = self.activation_formats
        text = f"{self.record.name} {'quantized as they load' if self.online_rule else 'as stored'}, "
        text += f"{few or '16-bit'} activations"
        if many != few:
            text += f" up to {MOST_16_BIT_ROWS} rows and {many} ones above"
        elif self.activations and not few:
            text += " in place of rounded ones"
        return text + f", which need no {self.input_scale_name}" * bool(self.input_scale_name)
