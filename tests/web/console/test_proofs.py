from sendbook import check_proof


def test_downloaded_proof_verifies_and_includes_content_only_on_request(admin, create_dead_letter, public_key):
    delivery_page = admin.get_page(f"/deliveries/{create_dead_letter('a')}")
    page = admin.get_url(delivery_page.find_link("Proof of these events"))
    assert page.get_texts("tbody code") == ["intent-recorded", "attempt-started", "attempt-failed", "dead-lettered"]
    plain_proof = admin.http.get(page.find_link("Download the proof"))
    content_proof = admin.http.get(page.find_link("With address"))
    assert check_proof(plain_proof.text, public_key) and check_proof(content_proof.text, public_key)
    assert plain_proof.json()["message"] is None and content_proof.json()["message"]


def test_proof_with_content_requires_content_scope(make_signed_in_client, create_dead_letter):
    path = f"/deliveries/{create_dead_letter('a')}/proof.json"
    assert make_signed_in_client("read").get_page(path, content="yes").status == 403


def test_proof_page_without_signing_key_returns_409_with_remedy(admin, create_dead_letter, tmp_path):
    (tmp_path / "sendbook.key").unlink()
    page = admin.get_page(f"/deliveries/{create_dead_letter('a')}/proof")
    assert page.status == 409 and "sendbook keygen" in page.get_text()


def test_checkpoint_page_shows_coverage_and_downloads_signed_note(ledger, admin, create_dead_letter):
    assert "No checkpoint has been signed yet" in admin.get_page("/checkpoint").get_text()
    create_dead_letter("a")
    checkpoint = ledger.checkpoint()
    page = admin.get_page("/checkpoint")
    assert checkpoint.root in page.get_text() and "Every event in the log" in page.get_text()
    assert admin.http.get(page.find_link("Download")).text == checkpoint.note
    create_dead_letter("b")
    assert "All but the events that were recorded since" in admin.get_page("/checkpoint").get_text()
