"""The KV cache as the scheduler sees it: blocks, who holds them, and the tiers behind them."""
