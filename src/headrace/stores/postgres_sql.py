"""The PostgreSQL store's format, and its statements. docs/stores.md describes the tables.

Each change is one statement, so a worker that stalls never keeps a transaction open.
"""

from ..core.store import PAGE_BYTES

VERSION = 2

# There are no foreign keys: checking each new row is over half the cost of a large append, which has locked
# its session's row anyway. A trigger deletes the contents, as it also sees an append that it had to wait for.
TABLES = f"""
CREATE TABLE sessions (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    cwd text NOT NULL, "user" text, modified float8 NOT NULL, status text NOT NULL, asking boolean NOT NULL,
    holder bigint, serial bigint NOT NULL, listening boolean NOT NULL DEFAULT FALSE,
    folded_summary bytea NOT NULL, info bytea NOT NULL);
CREATE INDEX held ON sessions (holder) WHERE holder IS NOT NULL;
CREATE INDEX recent ON sessions (modified, id);
CREATE INDEX by_user ON sessions ("user", modified, id) WHERE "user" IS NOT NULL;
CREATE INDEX ownerless ON sessions (modified, id) WHERE "user" IS NULL;
CREATE INDEX by_status ON sessions (status, modified, id) WHERE status != 'idle';
CREATE INDEX asking ON sessions (modified, id) WHERE asking;
CREATE TABLE events (session bigint, cursor bigint, data bytea NOT NULL, PRIMARY KEY (session, cursor));
CREATE TABLE history (
    session bigint, position bigint GENERATED ALWAYS AS IDENTITY, data bytea NOT NULL,
    PRIMARY KEY (session, position));
CREATE FUNCTION delete_contents() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE format('DELETE FROM %I.events WHERE session = $1', TG_TABLE_SCHEMA) USING OLD.number;
    EXECUTE format('DELETE FROM %I.history WHERE session = $1', TG_TABLE_SCHEMA) USING OLD.number;
    RETURN NULL;
END $$;
CREATE TRIGGER delete_contents AFTER DELETE ON sessions FOR EACH ROW EXECUTE FUNCTION delete_contents();
CREATE TABLE commands (
    id text PRIMARY KEY, listener bigint NOT NULL, session text, expires timestamptz NOT NULL,
    command bytea, reply bytea);
CREATE TABLE headrace_format AS SELECT {VERSION} AS version;
"""

# A worker keeps an advisory lock on its name for as long as it is connected.
UNCLAIMED = "(holder IS NULL OR pg_try_advisory_xact_lock_shared(holder))"
_OUR_EARLIER_CLAIM = "(holder = $2 AND serial <= $3)"
_NUMBER = "(SELECT number FROM sessions WHERE id = $1)"
_SWEEP = """WITH swept AS (
    DELETE FROM commands WHERE id IN (SELECT id FROM commands WHERE expires < now() FOR UPDATE SKIP LOCKED)
)"""

CREATE = """
INSERT INTO sessions (id, holder, serial, "user", cwd, modified, status, asking, folded_summary, info)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
ON CONFLICT (id) DO UPDATE SET serial = $3 WHERE sessions.holder = $2 AND sessions.serial = $3 RETURNING TRUE
"""
CLAIM = f"""
UPDATE sessions SET holder = $2, serial = $3, listening = FALSE
WHERE id = $1 AND ({_OUR_EARLIER_CLAIM} OR holder IS DISTINCT FROM $2 AND {UNCLAIMED}) RETURNING info
"""
RELEASE = f"UPDATE sessions SET holder = NULL WHERE id = $1 AND {_OUR_EARLIER_CLAIM}"
HELD = "SELECT id FROM sessions WHERE holder = $1"
IS_CLAIMED = f"SELECT FROM sessions WHERE id = $1 AND NOT {UNCLAIMED}"
IN_USE = f"SELECT FROM sessions WHERE holder IS NOT NULL AND NOT {UNCLAIMED} LIMIT 1"
DELETE = f"{_SWEEP} DELETE FROM sessions WHERE id = $1 AND {UNCLAIMED} RETURNING pg_notify($2, $3)"

# The appends of many sessions, as arrays of columns.
APPEND = """
WITH written AS (
    UPDATE sessions SET
        serial = new.serial, cwd = new.cwd, modified = new.modified, status = new.status, asking = new.asking,
        folded_summary = new.folded_summary, info = new.info
    FROM unnest($3::text[], $4::text[], $5::bigint[], $6::bigint[], $7::text[], $8::float8[], $9::text[],
                $10::boolean[], $11::bytea[], $12::bytea[])
        AS new (id, topic, serial, previous, cwd, modified, status, asking, folded_summary, info)
    WHERE sessions.id = ANY($3) AND sessions.id = new.id AND holder = $1
        AND sessions.serial >= new.previous AND sessions.serial < new.serial
    RETURNING sessions.id, number, topic
), new_events AS (
    INSERT INTO events SELECT number, cursor, data
    FROM unnest($13::text[], $14::bigint[], $15::bytea[]) AS new (id, cursor, data) JOIN written USING (id)
), new_history AS (
    INSERT INTO history (session, data) SELECT number, data
    FROM unnest($16::text[], $17::bytea[]) WITH ORDINALITY AS new (id, data, place) JOIN written USING (id)
    ORDER BY place
)
SELECT id, pg_notify($2, topic) FROM written
"""
WAS_WRITTEN = "SELECT FROM sessions WHERE id = $1 AND holder = $2 AND serial = $3"

INFO = "SELECT info FROM sessions WHERE id = $1"
HISTORY = f"SELECT data FROM history WHERE session = {_NUMBER} ORDER BY position"
_EVENTS = f"FROM events WHERE session = {_NUMBER} AND cursor > $2"
HAS_EVENTS = f"SELECT {_EVENTS} LIMIT 1"
EVENTS = f"""
SELECT cursor, data FROM (
    SELECT cursor, data, sum(length(data)) OVER (ORDER BY cursor) - length(data) AS size_before
    {_EVENTS} ORDER BY cursor LIMIT $3
) AS page WHERE size_before <= {PAGE_BYTES} ORDER BY cursor
"""

MARK_LISTENING = "UPDATE sessions SET listening = TRUE WHERE id = $1 AND holder = $2 RETURNING TRUE"
LISTENER = f"SELECT holder FROM sessions WHERE id = $1 AND listening AND NOT {UNCLAIMED}"

# An erased command keeps an empty row until it expires, so it is posted only once.
POST = """
INSERT INTO commands VALUES ($1, $2, $3, now() + make_interval(secs => $4), $5)
ON CONFLICT DO NOTHING RETURNING pg_notify($6, $7)
"""
_OUR_COMMANDS = "FROM commands WHERE listener = $1 AND command IS NOT NULL AND expires >= now()"
HAS_COMMANDS = f"SELECT {_OUR_COMMANDS} LIMIT 1"
TAKE = f"""{_SWEEP}
UPDATE commands SET command = NULL FROM (SELECT id, session, command {_OUR_COMMANDS} FOR UPDATE) AS taken
WHERE commands.id = taken.id RETURNING taken.id, taken.session, taken.command
"""
WITHDRAW = "UPDATE commands SET command = NULL WHERE id = $1 AND command IS NOT NULL RETURNING TRUE"
WRITE_REPLY = "UPDATE commands SET reply = $2 WHERE id = $1 AND session IS NOT NULL"
READ_REPLY = "SELECT reply FROM commands WHERE id = $1"
ERASE = "UPDATE commands SET session = NULL, command = NULL, reply = NULL WHERE id = $1"
