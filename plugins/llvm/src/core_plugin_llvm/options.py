"""The options of the llvm target."""

import pydantic

import core_compiler as cc


class LlvmOptions(cc.Options):
    """With none of `mtriple` and `mcpu`, the target is this machine's CPU."""

    mtriple: str | None = None
    mcpu: str | None = None
    mattr: cc.Words = ()
    """Features to add or remove, such as +neon or -avx512f."""
    num_cores: int | None = pydantic.Field(None, ge=1, le=1024)
    """Threads to run on. By default, one for each core that the process may use."""
    mfloat_abi: str | None = pydantic.Field(None, pattern="^(soft|hard)$")
    """Must agree with the triple, which is what decides it."""

    @pydantic.model_validator(mode="after")
    def _abi_matches(self) -> "LlvmOptions":
        if self.mfloat_abi and (self.mfloat_abi == "hard") != (self.mtriple or "").endswith("hf"):
            raise ValueError("-mfloat-abi=hard goes with a triple that ends in hf, and soft with others")
        return self
