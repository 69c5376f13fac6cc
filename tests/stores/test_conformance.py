import pytest

from headrace.stores import MemoryStore, SQLiteStore
from headrace.testing import StoreConformance


class TestMemory(StoreConformance):
    @pytest.fixture
    def store(self):
        return MemoryStore()

    @pytest.fixture
    def other(self, store):
        return store


class TestSQLite(StoreConformance):
    @pytest.fixture
    async def store(self, tmp_path):
        async with SQLiteStore(tmp_path / "with space?#.db") as store:
            yield store

    @pytest.fixture
    async def other(self, store):
        async with SQLiteStore(store.path) as other:
            yield other
