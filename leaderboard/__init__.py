"""The published leaderboard. The package takes only `boards.json` from it."""
