from tests.channels.stubs.provider import ProviderStub, build_json_reply


class AppriseStub(ProviderStub):
    """Apprise's generic JSON service. Apprise carries no handoff key, so `accepted_keys` lists each message's body."""

    def get_default_settings(self):
        return {
            "type": "apprise",
            "url": self.sink.url.replace("http://", "json://ledger:apprise-password-for-tests@") + "/hook",
        }

    def handle_request(self, request):
        self.accepted_keys.append(request.json()["message"])
        return build_json_reply(200, {})
