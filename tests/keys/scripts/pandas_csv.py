import pandas as pd

import snapreg

countries = pd.DataFrame({"id": [1, 2, 3], "country": ["fr", "de", None], "rate": [0.2, 0.1, None]})


@snapreg.cached("snapshots")
def features(directory, path):
    table = pd.read_csv(path).merge(countries, on="id")
    table["tax"] = table.apply(lambda row: row.price * row.rate, axis=1)
    table.to_parquet(f"{directory}/features.parquet")


print(features("sales.csv"))
