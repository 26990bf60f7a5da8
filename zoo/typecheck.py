"""The run-time type checker that jaxtyping's import hook applies."""

from beartype import BeartypeConf, beartype

checker = beartype(conf=BeartypeConf(is_pep484_tower=True))
