from pathlib import Path

import pandas as pd

import snapreg

TABLES = Path("tables")


@snapreg.cached("snapshots")
def totals(directory, since):
    table = pd.read_parquet(TABLES)
    table = table[table["day"] >= since]
    table.groupby("id")["price"].sum().to_csv(Path(directory, "totals.csv"))


print(totals(pd.Timestamp("2024-01-01")))
