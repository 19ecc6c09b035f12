"""`attnfuzz.watch`: says what each attention call of a model means, and sends it to the binary to be judged."""
