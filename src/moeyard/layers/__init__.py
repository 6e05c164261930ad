"""The pieces of a decoder layer, and a layer made of them."""
