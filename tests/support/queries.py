"""Records with query ids, and what must be stored for them."""

import numpy as np

from support.checkpoints import random_tokens

COUNT = 5


def records(vocab_size):
    """Lists of every length, ids of every shard, a shared prefix, and a row that generates."""
    random, found = np.random.RandomState(0), []
    for length in (2, 70, 150):
        tokens = random_tokens(length)
        labels = [-100 if at < length // 2 or at % 7 == 3 else t for at, t in enumerate(tokens)]
        targets = sum(label != -100 for label in labels)
        lists = [random.randint(-1, vocab_size, at % (COUNT + 1)).tolist() for at in range(targets)]
        lists[0] = [vocab_size - 1, 0, tokens[length // 2], 0]
        found.append({"input_ids": tokens, "labels": labels, "query_ids": lists})
    return [*found, {"input_ids": [5, 6, 7]}, {"prompt_token_ids": [5], "max_tokens": 3}]


def assert_answered(rows, dense_rows, asked):
    """`dense_rows` are the same job's with --logprobs all, so every bit must agree."""
    for row, dense, record in zip(rows, dense_rows, asked, strict=True):
        ids = np.full((len(row.targets["position"]), COUNT), -1)
        for own, given in zip(ids, record.get("query_ids", []), strict=False):
            own[: len(given)] = given
        np.testing.assert_array_equal(row.targets["query_ids"], ids)
        expected = np.where(ids < 0, -np.inf, np.take_along_axis(dense.targets["logprobs"], ids, 1))
        np.testing.assert_array_equal(row.targets["query_logprobs"], expected)
