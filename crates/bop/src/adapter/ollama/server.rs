//! Ollama's HTTP interface.

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bop_core::format::report::Spent;
use serde_json::{Value, json};
use ureq::http::Uri;

use super::tools;
use crate::adapter::Environment;
use crate::adapter::cli::{items, json, text};
use crate::adapter::task::{POLL, Task};
use crate::adapter::trouble::{Kind, Trouble};
use crate::variable;

const SUGGESTED_MODEL: &str = "qwen3:8b";
/// Ollama's own default, 4096 tokens, does not hold a card and a source file.
const CONTEXT_TOKENS: u64 = 32768;

pub struct Server {
    url: String,
    client: ureq::Agent,
    context_tokens: u64,
}

#[derive(Default)]
pub struct Reply {
    pub text: String,
    pub calls: Vec<Value>,
    pub usage: Spent,
    /// Whether the model stopped by itself, and not at a limit.
    pub is_whole: bool,
}

impl Server {
    /// The server that `OLLAMA_HOST` names, in `environment` or else in this process's own.
    pub fn find(environment: &Environment) -> Result<Self> {
        let address = environment.get("OLLAMA_HOST").cloned().or_else(|| variable("OLLAMA_HOST"));
        let unusable = |error| Trouble::new(Kind::Setup, format!("{error:#}"));
        let (url, is_local) =
            locate(&address.unwrap_or_default()).context("OLLAMA_HOST is not usable").map_err(unusable)?;
        let context_tokens =
            variable("OLLAMA_CONTEXT_LENGTH").map_or(Ok(CONTEXT_TOKENS), |size| size.parse());
        let context_tokens =
            context_tokens.context("OLLAMA_CONTEXT_LENGTH is no number").map_err(unusable)?;
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local));
        Ok(Self { url, client: config.build().into(), context_tokens })
    }

    pub fn ping(&self) -> Result<()> {
        let request = self.client.get(format!("{}/api/version", self.url));
        let config = request.config().timeout_global(Some(Duration::from_secs(2)));
        let reply = config.http_status_as_error(true).build().call();
        reply.map(drop).with_context(|| format!("no Ollama server answers at {}", self.url))
    }

    /// Refuses a server that is too old to know `truncate`. One that gives no version is trusted.
    pub fn check_version(&self, task: &Task) -> Result<()> {
        let reply = json(&self.request(task, "version", None)?.1);
        let version = text(&reply["version"]);
        let minor = version.strip_prefix("0.").and_then(|rest| rest.split('.').next()?.parse().ok());
        let refusal =
            format!("Ollama {version} may cut a prompt without saying so; update it to 0.13 or later");
        // A build from source calls itself 0.0.0.
        ensure!(!matches!(minor, Some(1..13)), Trouble::new(Kind::Setup, refusal));
        Ok(())
    }

    /// The most recently pulled model that runs here and can call tools.
    pub fn pick_model(&self, task: &Task) -> Result<String> {
        // A gateway in front of Ollama may pass on nothing but chats.
        let (200, listing) = self.request(task, "tags", None)? else {
            return Ok(SUGGESTED_MODEL.into());
        };
        for model in items(&json(&listing)["models"]).iter().filter(|model| model["remote_host"].is_null()) {
            let (_, details) = self.request(task, "show", Some(json!({"model": model["name"]})))?;
            if items(&json(&details)["capabilities"]).iter().any(|capability| capability == "tools") {
                return Ok(text(&model["name"]).into());
            }
        }
        bail!(Trouble::new(
            Kind::Setup,
            format!("no model can call tools; run `ollama pull {SUGGESTED_MODEL}`")
        ))
    }

    /// The model's next reply. `None` means that the messages do not fit its context.
    pub fn chat(&self, task: &Task, model: &str, messages: &[Value]) -> Result<Option<Reply>> {
        // One token over the budget shows that it was passed. Half the context ends a model that babbles.
        let longest = task.progress.tokens_left().unwrap_or(u64::MAX).min(self.context_tokens / 2) + 1;
        // Without `truncate` and `shift`, Ollama drops what does not fit, and does not say so.
        let body = json!({
            "model": model, "messages": messages, "tools": tools::definitions(),
            "stream": false, "truncate": false, "shift": false,
            "options": {"num_ctx": self.context_tokens, "num_predict": longest},
        });
        let (status, body) = self.request(task, "chat", Some(body))?;
        let mut reply = Reply::default();
        for chunk in body.lines().map(json) {
            match chunk["error"].as_str() {
                Some(error) if error.contains("exceeds the context length") => return Ok(None),
                Some(error) => bail!(refusal(status, error, model)),
                None => reply.text += text(&chunk["message"]["content"]),
            }
            reply.calls.extend_from_slice(items(&chunk["message"]["tool_calls"]));
            if chunk["done"] == true {
                let (input, output) = (chunk["prompt_eval_count"].as_u64(), chunk["eval_count"].as_u64());
                let usage = Spent { input, output, cost: None };
                return Ok(Some(Reply { usage, is_whole: chunk["done_reason"] != "length", ..reply }));
            }
        }
        ensure!(status == 200, refusal(status, &body, model));
        bail!(Trouble::new(Kind::Outage, "the reply broke off"))
    }

    /// A reply can take minutes, so it is awaited on a thread that the adapter can leave behind.
    fn request(&self, task: &Task, path: &str, body: Option<Value>) -> Result<(u16, String)> {
        let (client, url) = (self.client.clone(), format!("{}/api/{path}", self.url));
        let exchange = move || -> Result<_, ureq::Error> {
            let mut response = match body {
                Some(body) => client.post(url).send_json(body)?,
                None => client.get(url).call()?,
            };
            Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
        };
        let (sender, answer) = mpsc::channel();
        thread::spawn(move || sender.send(exchange()));
        loop {
            match answer.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => task.may_go_on()?,
                answer => return Ok(answer?.map_err(|error| self.unreachable(error))?),
            }
        }
    }

    fn unreachable(&self, error: ureq::Error) -> Trouble {
        match error {
            ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                let advice = "install it and run `ollama serve`, or set OLLAMA_HOST";
                Trouble::new(Kind::Setup, format!("Ollama is not running at {}; {advice}", self.url))
            }
            error => Trouble::new(Kind::Outage, format!("{}: {error}", self.url)),
        }
    }
}

fn refusal(status: u16, error: &str, model: &str) -> Trouble {
    let pull = |model| Trouble::new(Kind::Setup, format!("{error}; run `ollama pull {model}`"));
    match status {
        404 => pull(model),
        _ if error.contains("does not support tools") => pull(SUGGESTED_MODEL),
        _ => Trouble::from_provider(Some(status.into()), error),
    }
}

/// The server's URL and whether it is this machine, from an address that may lack any part, as Ollama's may.
fn locate(address: &str) -> Result<(String, bool)> {
    let (scheme, rest) = address.trim().split_once("://").unwrap_or(("", address.trim()));
    ensure!(["", "http"].contains(&scheme), "bop speaks only plain http");
    let default_host = if rest.is_empty() || rest.starts_with(':') { "127.0.0.1" } else { "" };
    let uri: Uri = format!("http://{default_host}{rest}").parse()?;
    let host = uri.host().context("it names no host")?;
    let port = uri.port_u16().unwrap_or(if scheme.is_empty() { 11434 } else { 80 });
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_local = host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified());
    Ok((format!("http://{host}:{port}{}", uri.path().trim_end_matches('/')), is_local))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_may_lack_any_part() {
        for (address, url, is_local) in [
            ("", "http://127.0.0.1:11434", true),
            (":8000", "http://127.0.0.1:8000", true),
            ("0.0.0.0", "http://0.0.0.0:11434", true),
            ("[::1]:1", "http://[::1]:1", true),
            ("http://localhost:8000/", "http://localhost:8000", true),
            ("http://gpu.example/ollama", "http://gpu.example:80/ollama", false),
        ] {
            assert_eq!(super::locate(address).unwrap(), (url.into(), is_local));
        }
        assert!(super::locate("https://gpu.example").is_err());
    }
}
