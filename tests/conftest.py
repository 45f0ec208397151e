import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from an architecture to the folders of a tiny policy and of its verifier."""
    import tiny

    root = tmp_path_factory.mktemp("models")

    def folders(architecture="llama"):
        policy, verifier = root / architecture, root / f"{architecture}-verifier"
        if not policy.exists():
            tiny.make_verifier(verifier, tiny.make_policy(policy, architecture))
        return policy, verifier

    return folders
