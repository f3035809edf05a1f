"""The leaderboard: taking records in, and the pages that are rendered from them."""
