import pytest

from streamcell.connectors.state_file import FileStore
from streamcell.stream.commits import Committer


@pytest.fixture
def eager_commits(monkeypatch):
    """A commit follows every batch."""
    commit_if_due = Committer.commit_if_due

    async def promptly(committer):
        patience = await commit_if_due(committer)
        await committer.wait_for_commit()
        return patience

    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    monkeypatch.setattr(Committer, "commit_if_due", promptly)
