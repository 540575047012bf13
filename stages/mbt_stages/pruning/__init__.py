"""The two baselines that shorten traces before SFT."""
