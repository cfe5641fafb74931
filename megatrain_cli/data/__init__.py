"""Rows in files become examples, steps and micro-batches. `load.load_data` is the way in.

1. `sources` finds the files that data.path names, and `readers` makes rows of them.
2. `formats` gives a row's columns our names, detects its format, and checks it.
3. `chat` renders a chat with its template, and finds the assistant turns: the loss mask, in characters.
4. `encoders` makes token ids and labels with the model's `tokenizer`, and truncates them.
5. `pipeline` runs 2 to 4 over all rows, in worker processes, and `cache` keeps the resulting `examples`.
6. `held_out` sets rows aside, `steps` chooses each step's examples, and `packing` makes micro-batches of them.
"""
