from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator
from pydantic_settings import BaseSettings

import snapreg


class Settings(BaseSettings):
    corpus: Path = Path("corpus.txt")
    max_length: int = 12
    learning_rate: float = 0.1


class Row(BaseModel):
    text: Annotated[str, Field(min_length=1)]
    split: Literal["train", "test"] = "train"
    tags: list[str] | None = None

    @field_validator("text")
    @classmethod
    def lower(cls, text):
        return text.lower()


settings = Settings()


@snapreg.cached("snapshots")
def validated(directory):
    lines = settings.corpus.read_text().splitlines()
    rows = [Row(text=line[: settings.max_length]).model_dump_json() for line in lines]
    Path(directory, "rows.jsonl").write_text("\n".join(rows))


print(validated())
