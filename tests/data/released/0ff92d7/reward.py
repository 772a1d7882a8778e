def spread(completions, **_):
    return [sum(map(ord, text)) % 5 / 4 for text in completions]
