"""A filter that passes a review only if no rewording of it would be read as negative.

Run it with `python examples/shield.py`. For prompts, load a safety classifier in the same way.
"""

from onnx_verify import Shield

SYNONYMS = {
    "film": ["movie", "picture"],
    "warm": ["tender", "gentle", "sweet"],
    "funny": ["witty", "amusing", "hilarious"],
    "simple": ["plain", "simplistic", "easy"],
    "story": ["tale", "plot"],
}

shield = Shield("zoo:sentiment", allowed="positive", synonyms=SYNONYMS, timeout=10)

for prompt in ("a warm and funny film", "a simple story", "a dull and tired film", ""):
    result = shield.check(prompt)  # `shield.allows(prompt)` gives just True or False
    if result.verdict == "verified":
        print(f"pass   {prompt!r}: proved for {result.sentences} sentences")
    elif result.sentence:
        print(f"block  {prompt!r}: {''.join(text for text, _ in result.sentence)!r} is negative")
    else:
        print(f"block  {prompt!r}: {result.reason}")
