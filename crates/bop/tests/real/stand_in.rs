//! A model server on loopback, and the settings that point a real agent CLI at it.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use bop_core::process::{self, Helper};
use serde_json::json;

/// `testkit/stand_in.py`, which ends with the value.
pub struct StandIn {
    url: String,
    log: tempfile::NamedTempFile,
    _server: Helper,
}

/// A `PATH` with the pinned CLIs first, and what they need. Panics if `cli` is not installed.
pub fn path_with(cli: &str) -> OsString {
    let default = || env::home_dir().unwrap().join(".cache/bop-test-tools");
    let bin = env::var_os("BOP_TEST_TOOLS").map_or_else(default, PathBuf::from).join("bin");
    assert!(bin.join(cli).exists(), "{cli} is not in {}; run testkit/install-agents.sh", bin.display());
    let folder = |program| which::which(program).expect(program).parent().unwrap().to_owned();
    env::join_paths([bin, folder("node"), folder("git"), "/usr/bin".into(), "/bin".into()]).unwrap()
}

impl StandIn {
    /// Starts it with arguments such as `--case`, `--command` and `--text`.
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with(process::command("python3"), arguments)
    }

    /// Starts it on the loopback of the network namespace that the process `pid` is in.
    pub fn start_beside(pid: u32, arguments: &[&str]) -> Self {
        let mut python = process::command("nsenter");
        python.args(["--net", "--target", &pid.to_string(), "python3"]);
        Self::start_with(python, arguments)
    }

    fn start_with(mut python: Command, arguments: &[&str]) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/stand_in.py");
        let log = tempfile::NamedTempFile::new().unwrap();
        python.arg(script).args(arguments).arg("--log").arg(log.path()).stdout(Stdio::piped());
        let mut server = Helper::spawn(&mut python).unwrap();
        let port = BufReader::new(server.0.stdout.take().unwrap()).lines().next();
        let url = format!("http://127.0.0.1:{}", port.expect("the stand-in did not start").unwrap());
        Self { url, log, _server: server }
    }

    /// The requests that the model has had, as JSON Lines.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Writes the CLI's settings into a scratch home, and gives the whole of its environment, for use after
    /// `env_clear`. Several CLIs can share a home and an environment, each with a stand-in of its own.
    pub fn configure(&self, cli: &str, home: &Path) -> Vec<(&'static str, OsString)> {
        let url = self.url.as_str();
        let write = |name: &str, content: &str| {
            fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
            fs::write(home.join(name), content).unwrap();
        };
        let own: &[(&str, &str)] = match cli {
            // A usage limit applies to a subscription, so it signs in with a token and not a key.
            "claude" => &[
                ("ANTHROPIC_BASE_URL", url),
                ("CLAUDE_CODE_OAUTH_TOKEN", "dummy"),
                ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                ("DISABLE_AUTOUPDATER", "1"),
            ],
            // Its default model offers no tool that the stand-in can call.
            "codex" => {
                let settings = format!(
                    "model = 'gpt-5.5'\nmodel_provider = 'stand_in'\ncheck_for_update_on_startup = false\n\
                     analytics.enabled = false\n[model_providers.stand_in]\nname = 'stand-in'\n\
                     base_url = '{url}/v1'\nenv_key = 'STAND_IN_KEY'\nwire_api = 'responses'\n"
                );
                write(".codex/config.toml", &settings);
                &[("STAND_IN_KEY", "dummy")]
            }
            "gemini" => {
                let settings = json!({
                    "model": {"name": "gemini-2.5-pro"},
                    "security": {"auth": {"selectedType": "gemini-api-key"}},
                    "privacy": {"usageStatisticsEnabled": false},
                    "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
                });
                write(".gemini/settings.json", &settings.to_string());
                &[("GOOGLE_GEMINI_BASE_URL", url), ("GEMINI_API_KEY", "dummy")]
            }
            "opencode" => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": format!("{url}/v1"), "apiKey": "dummy"},
                    "models": {"demo": {}},
                });
                let settings = json!({"model": "stand-in/demo", "provider": {"stand-in": provider}});
                write(".config/opencode/opencode.json", &settings.to_string());
                &[
                    ("OPENCODE_DISABLE_AUTOUPDATE", "1"),
                    ("OPENCODE_DISABLE_MODELS_FETCH", "1"),
                    ("OPENCODE_DISABLE_LSP_DOWNLOAD", "1"),
                ]
            }
            "aider" => {
                write(".aider.conf.yml", "model: openai/gpt-4o\nedit-format: whole\n");
                // Without a fresh list of prices, it tries to download one.
                write(".aider/caches/model_prices_and_context_window.json", r#"{"none": {}}"#);
                &[
                    ("OPENAI_API_BASE", &format!("{url}/v1")),
                    ("OPENAI_API_KEY", "dummy"),
                    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
                ]
            }
            _ => panic!("{cli} cannot be run against the stand-in"),
        };
        // Whatever else a CLI tries to reach is sent to the stand-in too, which refuses it.
        let shared = [("HTTPS_PROXY", url), ("NO_PROXY", "127.0.0.1"), ("LANG", "C.UTF-8")];
        let variables = own.iter().chain(&shared).map(|&(name, value)| (name, value.into()));
        variables.chain([("HOME", home.into()), ("PATH", path_with(cli))]).collect()
    }
}
