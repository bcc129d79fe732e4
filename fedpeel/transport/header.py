"""The base of all that a message says beside its tensors."""

from pydantic import BaseModel, ConfigDict


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
