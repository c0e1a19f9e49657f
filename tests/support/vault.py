"""Driving the vault over raw HTTP, and a stand-in for the services behind its connections."""

from starlette.requests import Request
from starlette.responses import JSONResponse

from support import wire

ADMIN_KEY = "an-admin-key-that-is-long-enough"
ADMIN = {"X-ADMIN-KEY": ADMIN_KEY}


class Vault:
    def __init__(self, http):
        self.http = http

    def admin(self, method, path="", **body):
        return self.http.request(method, f"/api/admin/apps{path}", json=body or None, headers=ADMIN)

    def invite(self, app_id):
        return self.admin("POST", appId=app_id).json()["registrationToken"]

    def register(self, app_id, token):
        body = {"appId": app_id, "registrationToken": token}
        return self.http.post("/api/client/register", json=body)

    def enrol(self, app_id="pay"):
        return App(self, app_id, self.register(app_id, self.invite(app_id)).json())

    def skill(self, agent, skill, headers, **arguments):
        body = wire.message("1.0", {"skill": skill, **arguments})
        return self.http.post(
            f"/api/{agent}/a2a", json=body, headers={"A2A-Version": "1.0"} | headers
        )

    def tool(self, name, /, **arguments):
        return wire.call_tool(self.http, name, arguments, headers=ADMIN).json()["result"]


class App:
    def __init__(self, vault, app_id, enrolled):
        self.vault, self.http, self.id = vault, vault.http, app_id
        self.client_secret = enrolled["clientSecret"]
        self.headers = {"X-AGENT-TOKEN": enrolled["accessToken"]}

    def get(self, **query):
        return self.http.get(f"/api/secrets/{self.id}", params=query, headers=self.headers)

    def value(self, **query):
        return self.get(**query).json()["secretValue"]

    def post(self, verb, **body):
        return self.http.post(f"/api/secrets/{self.id}/{verb}", json=body, headers=self.headers)

    def accepts(self, value, **body):
        return self.post("verify", secretValue=value, **body).json()["valid"]

    def token(self, secret=None):
        form, basic = {"grant_type": "client_credentials"}, (self.id, secret or self.client_secret)
        return self.http.post("/api/client/token", data=form, auth=basic)

    def renew(self):
        self.headers = {"X-AGENT-TOKEN": self.token().json()["access_token"]}

    def admin(self, method, path="", **body):
        return self.vault.admin(method, f"/{self.id}{path}", **body)

    def connect(self, url, value, **options):
        assert self.admin("PUT", "/secrets/api", secretValue=value).status_code == 200
        fields = {"baseUrl": url, "secret": "api", "header": "X-Key"} | options
        reply = self.admin("PUT", "/connections/shop", **fields)
        assert reply.status_code == 200, reply.text

    def use(self, method, path, headers=None, **options):
        url = f"/api/broker/connections/shop{path}"
        return self.http.request(method, url, headers=self.headers | (headers or {}), **options)


class Upstream:
    """Remembers each request, and answers with `await self.answer(request)`."""

    def __init__(self):
        self.seen = []

    async def answer(self, request):
        return JSONResponse({"headers": dict(request.headers)})

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            request.content = await request.body()
            self.seen.append(request)
            await (await self.answer(request))(scope, receive, send)


def data_of(reply):
    [part] = reply.json()["result"]["message"]["parts"]
    return part["data"]
