CREATE FUNCTION public.sendbook_append(given_time bigint, absent_stream bytea[] DEFAULT NULL::bytea[], unchanged_origin bigint[] DEFAULT NULL::bigint[], unchanged_version bigint[] DEFAULT NULL::bigint[], leased_origin bigint[] DEFAULT NULL::bigint[], leased_owner bigint[] DEFAULT NULL::bigint[], drained_id bigint[] DEFAULT NULL::bigint[], events_number bigint[] DEFAULT NULL::bigint[], events_origin bigint[] DEFAULT NULL::bigint[], events_version bigint[] DEFAULT NULL::bigint[], events_stream bytea[] DEFAULT NULL::bytea[], events_type text[] DEFAULT NULL::text[], events_data bytea[] DEFAULT NULL::bytea[], content_number bigint[] DEFAULT NULL::bigint[], content_note bytea[] DEFAULT NULL::bytea[], content_message bytea[] DEFAULT NULL::bytea[], erased_position bigint[] DEFAULT NULL::bigint[], erased_keep_message boolean[] DEFAULT NULL::boolean[], closed_origin bigint[] DEFAULT NULL::bigint[], reclaimed_line bytea[] DEFAULT NULL::bytea[], opened_origin bigint[] DEFAULT NULL::bigint[], opened_lane text[] DEFAULT NULL::text[], opened_ready boolean[] DEFAULT NULL::boolean[], opened_due_at bigint[] DEFAULT NULL::bigint[], opened_wake_at bigint[] DEFAULT NULL::bigint[], opened_expires_at bigint[] DEFAULT NULL::bigint[], opened_owner bigint[] DEFAULT NULL::bigint[], opened_line bytea[] DEFAULT NULL::bytea[], opened_sequence bigint[] DEFAULT NULL::bigint[], opened_started boolean[] DEFAULT NULL::boolean[], moved_origin bigint[] DEFAULT NULL::bigint[], moved_lane text[] DEFAULT NULL::text[], moved_ready boolean[] DEFAULT NULL::boolean[], moved_due_at bigint[] DEFAULT NULL::bigint[], moved_wake_at bigint[] DEFAULT NULL::bigint[], moved_expires_at bigint[] DEFAULT NULL::bigint[], moved_owner bigint[] DEFAULT NULL::bigint[], moved_line bytea[] DEFAULT NULL::bytea[], moved_sequence bigint[] DEFAULT NULL::bigint[], moved_started boolean[] DEFAULT NULL::boolean[], lines_line bytea[] DEFAULT NULL::bytea[], OUT head bigint, OUT recorded_at bigint) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET lock_timeout TO '30s'
    AS $$
        DECLARE last_position bigint; last_at bigint;
        BEGIN
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                RAISE 'Sendbook needs default_transaction_isolation to be read committed for its role';
            END IF;
            IF current_setting('synchronous_commit') = 'off' THEN
                PERFORM set_config('synchronous_commit', 'on', true);
            END IF;
            PERFORM pg_advisory_xact_lock('sendbook_log'::regclass::oid::bigint);
            IF cardinality(absent_stream) > 0 THEN IF EXISTS (WITH given(stream) AS (SELECT unnest(absent_stream::bytea[])) SELECT 1 FROM given WHERE (SELECT position FROM sendbook_log WHERE stream = given.stream AND origin = position) IS NOT NULL) THEN RETURN; END IF; END IF;
IF cardinality(unchanged_origin) > 0 THEN IF EXISTS (WITH given(origin, version) AS (SELECT unnest(unchanged_origin::bigint[]), unnest(unchanged_version::bigint[])) SELECT 1 FROM given WHERE (SELECT 1 FROM sendbook_log l
            WHERE l.origin = given.origin AND l.version = given.version + 1) IS NOT NULL) THEN RETURN; END IF; END IF;
IF cardinality(leased_origin) > 0 THEN IF EXISTS (WITH given(origin, owner) AS (SELECT unnest(leased_origin::bigint[]), unnest(leased_owner::bigint[])) SELECT 1 FROM given WHERE (SELECT owner = given.owner FROM sendbook_schedule s
            WHERE s.origin = given.origin) IS NOT TRUE) THEN RETURN; END IF; END IF;
IF cardinality(drained_id) > 0 THEN IF EXISTS (WITH given(id) AS (SELECT unnest(drained_id::bigint[])) SELECT 1 FROM given WHERE (SELECT refusal IS NULL FROM sendbook_inbox i WHERE i.id = given.id) IS NOT TRUE) THEN RETURN; END IF; END IF;
            SELECT position, at FROM sendbook_log ORDER BY position DESC LIMIT 1 INTO last_position, last_at;
            head := coalesce(last_position, 0);
            recorded_at := greatest(last_at, given_time);
            IF cardinality(events_number) > 0 THEN WITH given(number, origin, version, stream, type, data) AS (SELECT unnest(events_number::bigint[]), unnest(events_origin::bigint[]), unnest(events_version::bigint[]), unnest(events_stream::bytea[]), unnest(events_type::text[]), unnest(events_data::bytea[])) INSERT INTO sendbook_log (position, origin, at, version, stream, type, data)
            SELECT head + number, CASE WHEN given.origin < 0 THEN head - given.origin ELSE given.origin END, recorded_at, version, stream, type, data FROM given; END IF;
IF cardinality(content_number) > 0 THEN WITH given(number, note, message) AS (SELECT unnest(content_number::bigint[]), unnest(content_note::bytea[]), unnest(content_message::bytea[])) INSERT INTO sendbook_content (position, note, message) SELECT head + number, note, message FROM given; END IF;
IF cardinality(erased_position) > 0 THEN WITH given(position, keep_message) AS (SELECT unnest(erased_position::bigint[]), unnest(erased_keep_message::boolean[])) UPDATE sendbook_content SET note = NULL, message = NULL
            WHERE position = ANY(ARRAY(SELECT position FROM given WHERE NOT keep_message)); WITH given(position, keep_message) AS (SELECT unnest(erased_position::bigint[]), unnest(erased_keep_message::boolean[])) UPDATE sendbook_content SET note = NULL WHERE position = ANY(ARRAY(SELECT position FROM given WHERE keep_message)); END IF;
IF cardinality(closed_origin) > 0 THEN WITH given(origin) AS (SELECT unnest(closed_origin::bigint[])) DELETE FROM sendbook_schedule WHERE origin = ANY(ARRAY(SELECT origin FROM given)); END IF;
IF cardinality(reclaimed_line) > 0 THEN WITH given(line) AS (SELECT unnest(reclaimed_line::bytea[])) UPDATE sendbook_schedule SET turn = false WHERE turn AND line = ANY(ARRAY(SELECT line FROM given)); END IF;
IF cardinality(opened_origin) > 0 THEN WITH given(origin, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started) AS (SELECT unnest(opened_origin::bigint[]), unnest(opened_lane::text[]), unnest(opened_ready::boolean[]), unnest(opened_due_at::bigint[]), unnest(opened_wake_at::bigint[]), unnest(opened_expires_at::bigint[]), unnest(opened_owner::bigint[]), unnest(opened_line::bytea[]), unnest(opened_sequence::bigint[]), unnest(opened_started::boolean[])) INSERT INTO sendbook_schedule
    (origin, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started, turn)
    SELECT CASE WHEN given.origin < 0 THEN head - given.origin ELSE given.origin END, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started, line IS NULL OR started
    FROM given; END IF;
IF cardinality(moved_origin) > 0 THEN WITH given(origin, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started) AS (SELECT unnest(moved_origin::bigint[]), unnest(moved_lane::text[]), unnest(moved_ready::boolean[]), unnest(moved_due_at::bigint[]), unnest(moved_wake_at::bigint[]), unnest(moved_expires_at::bigint[]), unnest(moved_owner::bigint[]), unnest(moved_line::bytea[]), unnest(moved_sequence::bigint[]), unnest(moved_started::boolean[])) INSERT INTO sendbook_schedule
    (origin, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started, turn)
    SELECT CASE WHEN given.origin < 0 THEN head - given.origin ELSE given.origin END, lane, ready, due_at, wake_at, expires_at, owner, line, sequence, started, line IS NULL OR started
    FROM given WHERE true ON CONFLICT (origin) DO UPDATE SET owner = NULL,
            ready = excluded.ready, due_at = excluded.due_at, wake_at = excluded.wake_at, started = excluded.started; END IF;
IF cardinality(lines_line) > 0 THEN WITH given(line) AS (SELECT unnest(lines_line::bytea[])) UPDATE sendbook_schedule SET turn = false WHERE NOT started AND owner IS NULL
            AND origin = ANY(ARRAY(SELECT (SELECT origin FROM sendbook_schedule WHERE line = given.line AND turn) FROM given WHERE (SELECT origin FROM sendbook_schedule WHERE line = given.line AND turn) <> (SELECT origin FROM sendbook_schedule WHERE line = given.line ORDER BY sequence, origin LIMIT 1))); WITH given(line) AS (SELECT unnest(lines_line::bytea[])) UPDATE sendbook_schedule SET turn = true
            WHERE origin = ANY(ARRAY(SELECT (SELECT origin FROM sendbook_schedule WHERE line = given.line ORDER BY sequence, origin LIMIT 1) FROM given WHERE (SELECT origin FROM sendbook_schedule WHERE line = given.line AND turn) IS NULL)); END IF;
IF cardinality(drained_id) > 0 THEN WITH given(id) AS (SELECT unnest(drained_id::bigint[])) DELETE FROM sendbook_inbox WHERE id = ANY(ARRAY(SELECT id FROM given)); END IF;
            IF cardinality(opened_origin) > 0 OR cardinality(lines_line) > 0 THEN
                PERFORM pg_notify('sendbook', '');
            END IF;
        END $$;
CREATE FUNCTION public.sendbook_refuse() RETURNS trigger
    LANGUAGE plpgsql
    AS $$ BEGIN RAISE 'the Sendbook log is append-only'; END $$;
CREATE TABLE public.sendbook_alerts (
    kind text NOT NULL,
    channel text NOT NULL,
    since bigint,
    text text
);
CREATE TABLE public.sendbook_aliases (
    term bigint NOT NULL,
    origin bigint NOT NULL
);
CREATE TABLE public.sendbook_checkpoints (
    size bigint NOT NULL,
    at bigint NOT NULL,
    note text NOT NULL
);
CREATE TABLE public.sendbook_content (
    "position" bigint NOT NULL,
    note bytea,
    message bytea
);
CREATE TABLE public.sendbook_dead_letters (
    tenant text NOT NULL,
    channel text NOT NULL,
    cause text NOT NULL,
    n bigint
);
CREATE TABLE public.sendbook_deliveries (
    origin bigint NOT NULL,
    recipient bigint,
    ref bigint,
    key bigint,
    in_flight boolean NOT NULL,
    status text NOT NULL,
    cause text,
    channel text NOT NULL,
    tenant text,
    category text
);
CREATE TABLE public.sendbook_gates (
    origin bigint NOT NULL,
    "position" bigint NOT NULL
);
CREATE TABLE public.sendbook_inbox (
    id bigint NOT NULL,
    notification text NOT NULL,
    routing text,
    refusal text
);
ALTER TABLE public.sendbook_inbox ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.sendbook_inbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.sendbook_keys (
    digest bytea NOT NULL,
    name text NOT NULL,
    scopes text NOT NULL,
    tenant text,
    created_at bigint NOT NULL,
    expires_at bigint,
    revoked_at bigint
);
CREATE TABLE public.sendbook_ledger (
    format bigint NOT NULL,
    id text NOT NULL,
    secret bytea NOT NULL
);
CREATE TABLE public.sendbook_log (
    "position" bigint NOT NULL,
    origin bigint NOT NULL,
    at bigint NOT NULL,
    version integer NOT NULL,
    stream bytea NOT NULL,
    type text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.sendbook_rates (
    channel text NOT NULL,
    free_at_us bigint NOT NULL
);
CREATE TABLE public.sendbook_schedule (
    origin bigint NOT NULL,
    due_at bigint NOT NULL,
    wake_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    owner bigint,
    sequence bigint,
    ready boolean NOT NULL,
    turn boolean NOT NULL,
    started boolean NOT NULL,
    lane text NOT NULL COLLATE pg_catalog."C",
    line bytea
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');
CREATE TABLE public.sendbook_suppressions (
    "position" bigint NOT NULL,
    origin bigint NOT NULL,
    tenant text
);
CREATE TABLE public.sendbook_tallies (
    tenant text NOT NULL,
    span bigint NOT NULL,
    minute bigint NOT NULL,
    channel text NOT NULL,
    measure text NOT NULL,
    n bigint,
    total_ms bigint
);
CREATE TABLE public.sendbook_totals (
    tenant text NOT NULL,
    channel text NOT NULL,
    queued bigint,
    sending bigint,
    delayed bigint,
    uncertain bigint,
    sent bigint,
    delivered bigint,
    failed bigint,
    expired bigint,
    suppressed bigint,
    cancelled bigint
);
CREATE TABLE public.sendbook_traffic (
    tenant text NOT NULL,
    span bigint NOT NULL,
    minute bigint NOT NULL,
    channel text NOT NULL,
    recorded bigint,
    attempts bigint,
    waited_ms bigint,
    longest_wait_ms bigint,
    first_accepted bigint,
    sent bigint
);
CREATE TABLE public.sendbook_unmatched (
    origin bigint NOT NULL,
    term bigint,
    recipient bigint,
    delivery bigint,
    channel text,
    tenant text,
    stream bytea NOT NULL
);
CREATE TABLE public.sendbook_views (
    name text NOT NULL,
    "position" bigint NOT NULL,
    version bigint DEFAULT 0 NOT NULL,
    error text
);
CREATE TABLE public.sendbook_workers (
    id bigint NOT NULL,
    alive_until bigint NOT NULL,
    channels text NOT NULL
);
INSERT INTO public.sendbook_content VALUES (1, '\x1bcccea696762e6116c6e9c92d99bf357b226b6579223a226669727374222c2266696e6765727072696e74223a22313a313638383037383466363564383936336332323062316230222c22746f223a2268747470733a2f2f7368617265642e6578616d706c652e746573742f61222c226f72646572696e675f6b6579223a226f72646572222c2273657175656e6365223a307d', '\x7bd5d47e446fcec2a3d811736110e5787b7d0a62');
INSERT INTO public.sendbook_content VALUES (2, '\x8c2e0718822ce47ca8c74107e66cb0e47b226b6579223a226669727374222c22746f223a2261406578616d706c652e74657374222c226f72646572696e675f6b6579223a226f72646572222c2273657175656e6365223a307d', NULL);
INSERT INTO public.sendbook_content VALUES (3, '\x85c924c3597164c4a6058a00581a22b27b226b6579223a227365636f6e64222c2266696e6765727072696e74223a22313a313638383037383466363564383936336332323062316230222c22746f223a2268747470733a2f2f7368617265642e6578616d706c652e746573742f61222c226f72646572696e675f6b6579223a226f72646572222c2273657175656e6365223a307d', '\xb2b3f4d58d82ca6386d2c96e760e819b7b7d0a62');
INSERT INTO public.sendbook_content VALUES (4, '\x2de50472433d2e44fed8b6b8357e44cd7b226b6579223a227365636f6e64222c22746f223a2261406578616d706c652e74657374222c226f72646572696e675f6b6579223a226f72646572222c2273657175656e6365223a307d', NULL);
INSERT INTO public.sendbook_content VALUES (9, '\xb99e8306dda748a61e029a8a3f415b027b226b6579223a226f746865722d74656e616e74222c2266696e6765727072696e74223a22313a336331393265363230333131376636646365613935326435222c22746f223a2268747470733a2f2f7368617265642e6578616d706c652e746573742f62227d', '\x39f3c3e693114351dcbed407e3e6b6057b7d0a62');
INSERT INTO public.sendbook_content VALUES (10, '\xdf0e7337420c13f8f5d40f6ce079d1b97b226b6579223a22676f6e65222c2266696e6765727072696e74223a22313a373265626133626465326633623361363831386635643462222c22746f223a2268747470733a2f2f676f6e652e6578616d706c652e746573742f227d', '\x4a146cf0d98a98e1cf999661f967bdaf7b7d0a62');
INSERT INTO public.sendbook_deliveries VALUES (1, 4087167032773027740, NULL, 5976178514745382354, false, 'delayed', NULL, 'hooks', 'a', NULL);
INSERT INTO public.sendbook_deliveries VALUES (2, 2068430932390836666, NULL, 5976178514745382354, false, 'delayed', NULL, 'email', 'a', NULL);
INSERT INTO public.sendbook_deliveries VALUES (3, 4087167032773027740, NULL, 1054897213210537474, false, 'delayed', NULL, 'hooks', 'a', NULL);
INSERT INTO public.sendbook_deliveries VALUES (4, 2068430932390836666, NULL, 1054897213210537474, false, 'delayed', NULL, 'email', 'a', NULL);
INSERT INTO public.sendbook_deliveries VALUES (9, 4518791660120319300, NULL, 2556227978463280914, false, 'queued', NULL, 'hooks', 'b c', NULL);
INSERT INTO public.sendbook_deliveries VALUES (10, 693252433797357882, NULL, NULL, false, 'cancelled', 'requested', 'hooks', NULL, NULL);
INSERT INTO public.sendbook_gates VALUES (8, 8);
INSERT INTO public.sendbook_gates VALUES (14, 14);
INSERT INTO public.sendbook_ledger VALUES (1, 'e7a8136a6b6aa8ba1de69f0f57855cab', '\xf5b165224a58b791df6af1d8303e61cdc4bb86c3d1c427103c344c4189eb2f1e');
INSERT INTO public.sendbook_log VALUES (1, 1, 1798794000000, 1, '\x0bb2bd258ae45f667274d0db68050001', 'intent-recorded', '\x7b2276223a312c22646967657374223a225f74566a63485968474277717256486a43686550426b6831446e727367336b56536753505f676757324b6f3d222c226368616e6e656c223a22686f6f6b73222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a22366f61776b7958614576746a7577475a70764d543670384f476b333939426f59574e4a39704632574d48493d222c2274656e616e74223a2261222c226f726465726564223a747275652c2264657374696e6174696f6e223a2236346665323961383965613733653637222c2274617267657473223a327d');
INSERT INTO public.sendbook_log VALUES (2, 2, 1798794000000, 1, '\x0bb2bd258ae45f667274d0db68050002', 'intent-recorded', '\x7b2276223a312c22646967657374223a224d5a47302d6f5533535f564c33654b70493257304c434f3166704766446b596672374f4c526f6a6b5f73383d222c226368616e6e656c223a22656d61696c222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a22366f61776b7958614576746a7577475a70764d543670384f476b333939426f59574e4a39704632574d48493d222c2274656e616e74223a2261222c226f726465726564223a747275652c22696e646578223a312c2274617267657473223a327d');
INSERT INTO public.sendbook_log VALUES (3, 3, 1798794000000, 1, '\x46c62f6090bceb879dfe52ae1adc0001', 'intent-recorded', '\x7b2276223a312c22646967657374223a22754f59666c736d30376a34556d34326e5131697641796147695a334e374b4a5471784564333543716f41413d222c226368616e6e656c223a22686f6f6b73222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a224e3567346e496b4b4b7a516a7a4b37644a39386b3162793631354e75484f754c56727873785263466a4d383d222c2274656e616e74223a2261222c226f726465726564223a747275652c2264657374696e6174696f6e223a2236346665323961383965613733653637222c2274617267657473223a327d');
INSERT INTO public.sendbook_log VALUES (4, 4, 1798794000000, 1, '\x46c62f6090bceb879dfe52ae1adc0002', 'intent-recorded', '\x7b2276223a312c22646967657374223a2267523046745349746647626962754250534445504f79566e327a6442436b547076324279653464795067733d222c226368616e6e656c223a22656d61696c222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a224e3567346e496b4b4b7a516a7a4b37644a39386b3162793631354e75484f754c56727873785263466a4d383d222c2274656e616e74223a2261222c226f726465726564223a747275652c22696e646578223a312c2274617267657473223a327d');
INSERT INTO public.sendbook_log VALUES (5, 1, 1798794000000, 2, '\x0bb2bd258ae45f667274d0db68050001', 'attempt-started', '\x7b2276223a312c22617474656d7074223a312c227363686564756c65645f6174223a313739383739343030303030307d');
INSERT INTO public.sendbook_log VALUES (6, 1, 1798794000000, 3, '\x0bb2bd258ae45f667274d0db68050001', 'attempt-failed', '\x7b2276223a312c22617474656d7074223a312c226f7574636f6d65223a227472616e7369656e74222c22746f6f6b5f6d73223a302c22636f6465223a22687474702d353033227d');
INSERT INTO public.sendbook_log VALUES (7, 1, 1798794000000, 4, '\x0bb2bd258ae45f667274d0db68050001', 'retry-scheduled', '\x7b2276223a312c226475655f6174223a313739383739343030343836347d');
INSERT INTO public.sendbook_log VALUES (8, 8, 1798794000000, 1, '\x008c6aa62363b14ce6ce0b4fb267f762', 'breaker-opened', '\x7b2276223a312c226368616e6e656c223a22686f6f6b73222c2264657374696e6174696f6e223a2236346665323961383965613733653637222c2270726f62655f6174223a313739383739343030313030307d');
INSERT INTO public.sendbook_log VALUES (9, 9, 1798794000000, 1, '\x8cea9f813576be4c64bfdee488980001', 'intent-recorded', '\x7b2276223a312c22646967657374223a2242385f376f4c724d704b55584b4d6b57537a67626a6a556c6f675a51485576414b546b5843736474445a773d222c226368616e6e656c223a22686f6f6b73222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a226d3551706564495a75676c594d5a744c6a66636449623430484e797973684d416f61364d2d694d316330773d222c2274656e616e74223a22622063222c2264657374696e6174696f6e223a2236346665323961383965613733653637227d');
INSERT INTO public.sendbook_log VALUES (10, 10, 1798794000000, 1, '\x823cc75fe1cd2aba13859fa109ef0001', 'intent-recorded', '\x7b2276223a312c22646967657374223a2241645235656341366c594746444742686570317744626b33447a7166344e75724530365f704830306d6f453d222c226368616e6e656c223a22686f6f6b73222c2270726f66696c65223a5b32362c353030302c31343430303030302c333630303030302c3235393230303030302c315d2c22657870697265735f6174223a313739393035333230303030302c2273697a65223a32302c226d6573736167655f646967657374223a226c396e67364533434c4b635236695839352d4654355a4b317a72514a526a30683265624461656a69376b553d222c2264657374696e6174696f6e223a2237653330363937336535373333313333227d');
INSERT INTO public.sendbook_log VALUES (11, 10, 1798794000000, 2, '\x823cc75fe1cd2aba13859fa109ef0001', 'attempt-started', '\x7b2276223a312c22617474656d7074223a312c227363686564756c65645f6174223a313739383739343030303030307d');
INSERT INTO public.sendbook_log VALUES (12, 10, 1798794000000, 3, '\x823cc75fe1cd2aba13859fa109ef0001', 'attempt-failed', '\x7b2276223a312c22617474656d7074223a312c226f7574636f6d65223a227472616e7369656e74222c22746f6f6b5f6d73223a302c22636f6465223a22687474702d353033227d');
INSERT INTO public.sendbook_log VALUES (13, 10, 1798794000000, 4, '\x823cc75fe1cd2aba13859fa109ef0001', 'retry-scheduled', '\x7b2276223a312c226475655f6174223a313739383739343030323537337d');
INSERT INTO public.sendbook_log VALUES (14, 14, 1798794000000, 1, '\x135328712f85c895ef7cb4ac7c9e81f8', 'breaker-opened', '\x7b2276223a312c226368616e6e656c223a22686f6f6b73222c2264657374696e6174696f6e223a2237653330363937336535373333313333222c2270726f62655f6174223a313739383739343030313030307d');
INSERT INTO public.sendbook_log VALUES (15, 10, 1798794000000, 5, '\x823cc75fe1cd2aba13859fa109ef0001', 'cancelled', '\x7b2276223a312c226163746f72223a226f70657261746f72227d');
INSERT INTO public.sendbook_schedule VALUES (2, 1798794000000, 1799053200000, 1799053200000, NULL, 0, true, false, false, 'email 100  a', '\x403731df6b4e26cbad22844100dfc6a7');
INSERT INTO public.sendbook_schedule VALUES (3, 1798794000000, 1799053200000, 1799053200000, NULL, 0, true, false, false, 'hooks 100 64fe29a89ea73e67 a', '\x403731df6b4e26cbad22844100dfc6a7');
INSERT INTO public.sendbook_schedule VALUES (4, 1798794000000, 1799053200000, 1799053200000, NULL, 0, true, false, false, 'email 100  a', '\x403731df6b4e26cbad22844100dfc6a7');
INSERT INTO public.sendbook_schedule VALUES (1, 1798794004864, 1798794004864, 1799053200000, NULL, 0, false, true, true, 'hooks 100 64fe29a89ea73e67 a', '\x403731df6b4e26cbad22844100dfc6a7');
INSERT INTO public.sendbook_schedule VALUES (9, 1798794000000, 1799053200000, 1799053200000, NULL, NULL, true, true, false, 'hooks 100 64fe29a89ea73e67 b c', NULL);
INSERT INTO public.sendbook_tallies VALUES ('a', 1, 29979900, 'hooks', 'first:transient', 1, 0);
INSERT INTO public.sendbook_tallies VALUES ('a', 1, 29979900, 'hooks', 'retries', 1, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 1, 29979900, 'hooks', 'first:transient', 2, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 1, 29979900, 'hooks', 'retries', 2, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 60, 29979900, 'hooks', 'first:transient', 2, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 60, 29979900, 'hooks', 'retries', 2, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 1, 29979900, 'hooks', 'ended:cancelled:requested', 1, 0);
INSERT INTO public.sendbook_tallies VALUES ('', 60, 29979900, 'hooks', 'ended:cancelled:requested', 1, 0);
INSERT INTO public.sendbook_totals VALUES ('', 'email', 2, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_totals VALUES ('a', 'email', 2, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_totals VALUES ('a', 'hooks', 1, 0, 1, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_totals VALUES ('b c', 'hooks', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_totals VALUES ('', 'hooks', 2, 0, 1, 0, 0, 0, 0, 0, 0, 1);
INSERT INTO public.sendbook_traffic VALUES ('', 1, 29979900, 'email', 2, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('', 60, 29979900, 'email', 2, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('a', 1, 29979900, 'email', 2, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('a', 1, 29979900, 'hooks', 2, 1, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('b c', 1, 29979900, 'hooks', 1, 0, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('', 1, 29979900, 'hooks', 4, 2, 0, 0, 0, 0);
INSERT INTO public.sendbook_traffic VALUES ('', 60, 29979900, 'hooks', 4, 2, 0, 0, 0, 0);
INSERT INTO public.sendbook_views VALUES ('alerts', 15, 1, NULL);
INSERT INTO public.sendbook_views VALUES ('dead-letters', 15, 1, NULL);
INSERT INTO public.sendbook_views VALUES ('deliveries', 15, 1, NULL);
INSERT INTO public.sendbook_views VALUES ('figures', 15, 1, NULL);
INSERT INTO public.sendbook_views VALUES ('gates', 15, 1, NULL);
INSERT INTO public.sendbook_views VALUES ('suppressions', 15, 1, NULL);
INSERT INTO public.sendbook_workers VALUES (-2726213999444109618, 1798794030000, 'hooks');
SELECT pg_catalog.setval('public.sendbook_inbox_id_seq', 1, false);
ALTER TABLE ONLY public.sendbook_alerts
    ADD CONSTRAINT sendbook_alerts_pkey PRIMARY KEY (kind, channel);
ALTER TABLE ONLY public.sendbook_aliases
    ADD CONSTRAINT sendbook_aliases_pkey PRIMARY KEY (term, origin);
ALTER TABLE ONLY public.sendbook_checkpoints
    ADD CONSTRAINT sendbook_checkpoints_pkey PRIMARY KEY (size);
ALTER TABLE ONLY public.sendbook_content
    ADD CONSTRAINT sendbook_content_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.sendbook_dead_letters
    ADD CONSTRAINT sendbook_dead_letters_pkey PRIMARY KEY (tenant, channel, cause);
ALTER TABLE ONLY public.sendbook_deliveries
    ADD CONSTRAINT sendbook_deliveries_pkey PRIMARY KEY (origin);
ALTER TABLE ONLY public.sendbook_gates
    ADD CONSTRAINT sendbook_gates_pkey PRIMARY KEY (origin);
ALTER TABLE ONLY public.sendbook_inbox
    ADD CONSTRAINT sendbook_inbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sendbook_keys
    ADD CONSTRAINT sendbook_keys_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.sendbook_log
    ADD CONSTRAINT sendbook_log_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.sendbook_rates
    ADD CONSTRAINT sendbook_rates_pkey PRIMARY KEY (channel);
ALTER TABLE ONLY public.sendbook_schedule
    ADD CONSTRAINT sendbook_schedule_pkey PRIMARY KEY (origin);
ALTER TABLE ONLY public.sendbook_suppressions
    ADD CONSTRAINT sendbook_suppressions_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.sendbook_tallies
    ADD CONSTRAINT sendbook_tallies_pkey PRIMARY KEY (tenant, span, minute, channel, measure);
ALTER TABLE ONLY public.sendbook_totals
    ADD CONSTRAINT sendbook_totals_pkey PRIMARY KEY (tenant, channel);
ALTER TABLE ONLY public.sendbook_traffic
    ADD CONSTRAINT sendbook_traffic_pkey PRIMARY KEY (tenant, span, minute, channel);
ALTER TABLE ONLY public.sendbook_unmatched
    ADD CONSTRAINT sendbook_unmatched_pkey PRIMARY KEY (origin);
ALTER TABLE ONLY public.sendbook_views
    ADD CONSTRAINT sendbook_views_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.sendbook_workers
    ADD CONSTRAINT sendbook_workers_pkey PRIMARY KEY (id);
CREATE INDEX sendbook_91b69813_aliases_0 ON public.sendbook_aliases USING btree (origin);
CREATE INDEX sendbook_91b69813_deliveries_0 ON public.sendbook_deliveries USING btree (status, ((origin + 0)));
CREATE INDEX sendbook_91b69813_deliveries_1 ON public.sendbook_deliveries USING btree (channel, ((origin + 0)));
CREATE INDEX sendbook_91b69813_deliveries_2 ON public.sendbook_deliveries USING btree (origin) WHERE in_flight;
CREATE INDEX sendbook_91b69813_deliveries_3 ON public.sendbook_deliveries USING btree (cause, ((origin + 0))) WHERE (cause IS NOT NULL);
CREATE INDEX sendbook_91b69813_deliveries_4 ON public.sendbook_deliveries USING btree (tenant, ((origin + 0))) WHERE (tenant IS NOT NULL);
CREATE INDEX sendbook_91b69813_deliveries_5 ON public.sendbook_deliveries USING btree (category, ((origin + 0))) WHERE (category IS NOT NULL);
CREATE INDEX sendbook_91b69813_deliveries_6 ON public.sendbook_deliveries USING btree (recipient, ((origin + 0))) WHERE (recipient IS NOT NULL);
CREATE INDEX sendbook_91b69813_deliveries_7 ON public.sendbook_deliveries USING btree (ref, ((origin + 0))) WHERE (ref IS NOT NULL);
CREATE INDEX sendbook_91b69813_deliveries_8 ON public.sendbook_deliveries USING btree (key, ((origin + 0))) WHERE (key IS NOT NULL);
CREATE INDEX sendbook_91b69813_unmatched_0 ON public.sendbook_unmatched USING btree (term);
CREATE INDEX sendbook_91b69813_unmatched_1 ON public.sendbook_unmatched USING btree (recipient);
CREATE INDEX sendbook_91b69813_unmatched_2 ON public.sendbook_unmatched USING btree (origin) WHERE (delivery IS NOT NULL);
CREATE INDEX sendbook_af0e7b31_suppressions_0 ON public.sendbook_suppressions USING btree (origin);
CREATE INDEX sendbook_af0e7b31_suppressions_1 ON public.sendbook_suppressions USING btree (tenant, (("position" + 0)));
CREATE INDEX sendbook_inbox_set_aside ON public.sendbook_inbox USING btree (id) WHERE (refusal IS NOT NULL);
CREATE INDEX sendbook_inbox_waiting ON public.sendbook_inbox USING btree (id) WHERE (refusal IS NULL);
CREATE UNIQUE INDEX sendbook_log_streams ON public.sendbook_log USING btree (stream) WHERE (origin = "position");
CREATE UNIQUE INDEX sendbook_log_versions ON public.sendbook_log USING btree (origin, version);
CREATE INDEX sendbook_schedule_lines ON public.sendbook_schedule USING btree (line, sequence, origin) WHERE (line IS NOT NULL);
CREATE INDEX sendbook_schedule_ready ON public.sendbook_schedule USING btree (lane, due_at, origin) WHERE (ready AND turn);
CREATE UNIQUE INDEX sendbook_schedule_turns ON public.sendbook_schedule USING btree (line) WHERE ((line IS NOT NULL) AND turn);
CREATE INDEX sendbook_schedule_wake ON public.sendbook_schedule USING btree (wake_at, ((origin + 0)));
CREATE TRIGGER sendbook_log_append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON public.sendbook_log FOR EACH STATEMENT EXECUTE FUNCTION public.sendbook_refuse();
