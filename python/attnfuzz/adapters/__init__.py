"""One short file for each library. `docs/adapters.md` gives the rules that they follow."""
