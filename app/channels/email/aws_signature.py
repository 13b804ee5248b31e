"""AWS Signature Version 4, for a POST without a query string.

botocore is not used, because it writes the session token to its debug log and is slow to import.
"""

import hmac
import time
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import urlsplit


class AwsCredentials(NamedTuple):
    access_key_id: str
    secret_access_key: str
    session_token: str | None


def build_signed_headers(
    credentials: AwsCredentials, region: str, service: str, url: str, body: bytes
) -> dict[str, str]:
    target, timestamp = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    # The canonical request requires the headers in sorted order.
    headers = {"content-type": "application/json", "host": target.netloc, "x-amz-date": timestamp}
    if credentials.session_token:
        headers["x-amz-security-token"] = credentials.session_token
    signed_names = ";".join(headers)
    canonical_headers = "".join(f"{name}:{value}\n" for name, value in headers.items())
    canonical_request = f"POST\n{target.path}\n\n{canonical_headers}\n{signed_names}\n{sha256(body).hexdigest()}"
    scope = f"{timestamp[:8]}/{region}/{service}/aws4_request"
    digest = f"AWS4{credentials.secret_access_key}".encode()
    string_to_sign = f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{sha256(canonical_request.encode()).hexdigest()}"
    for step in (*scope.split("/"), string_to_sign):
        digest = hmac.digest(digest, step.encode(), "sha256")
    credential = f"{credentials.access_key_id}/{scope}"
    parameters = f"Credential={credential}, SignedHeaders={signed_names}, Signature={digest.hex()}"
    return {**headers, "authorization": f"AWS4-HMAC-SHA256 {parameters}"}
