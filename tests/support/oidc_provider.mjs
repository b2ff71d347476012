// Runs the npm package oidc-provider with its default protocol behavior and a one-step sign-in page.
// Arguments: the package's directory, the client's redirect URI, --host HOST, --port PORT.
import { createRequire } from "node:module";
import { parseArgs } from "node:util";

const { values, positionals } = parseArgs({
  options: { host: { type: "string" }, port: { type: "string" } },
  allowPositionals: true,
});
const [packageDirectory, redirectUri] = positionals;
const { Provider } = createRequire(import.meta.url)(`${packageDirectory}/lib/index.js`);

const ACCOUNT = { sub: "00u8f3", name: "Carla Müller", groups: ["platform"] };
const SIGN_IN_PAGE = `<!doctype html><link rel="icon" href="data:,">
  <a href="?decision=allow">Allow</a> <a href="?decision=deny">Deny</a>`;

const provider = new Provider(`http://${values.host}:${values.port}`, {
  clients: [{ client_id: "ardor-console", client_secret: "s3cret+/:%", redirect_uris: [redirectUri] }],
  claims: { profile: ["name"], groups: ["groups"] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount: (_, accountId) => ({ accountId, claims: () => ACCOUNT }),
});

async function createResult(decision, { params }) {
  if (decision !== "allow") return { error: "access_denied", error_description: "the user declined" };
  const grant = new provider.Grant({ accountId: ACCOUNT.sub, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return { login: { accountId: ACCOUNT.sub }, consent: { grantId: await grant.save() } };
}

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const { req, res, query } = context;
  if (!query.decision) return void (context.body = SIGN_IN_PAGE);
  const result = await createResult(query.decision, await provider.interactionDetails(req, res));
  context.redirect(await provider.interactionResult(req, res, result));
});
provider.listen(Number(values.port), values.host);
