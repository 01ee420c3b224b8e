"""What the backends' tests share."""


def embed(encoder, picture, norms, adapters):
    """Run one picture through each adapter."""
    return encoder.encode([picture] * len(adapters), norms, adapters)["embedding"]
