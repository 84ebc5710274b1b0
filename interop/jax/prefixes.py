"""The dialects that JAX prints, by how their names begin."""

PREFIXES = ("stablehlo.", "chlo.", "mhlo.", "sdy.")
TYPE_PREFIXES = (*PREFIXES, "quant.")
