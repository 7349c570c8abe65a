import datasets

import snapreg


def count(batch):
    return {"words": [len(text.split()) for text in batch["text"]]}


@snapreg.cached("snapshots")
def prepare(directory, data_files):
    dataset = datasets.Dataset.from_text(data_files)
    dataset.map(count, batched=True, num_proc=2).save_to_disk(directory)


print(prepare("corpus.txt"))
