//! The one place that talks to the cluster, through `kubectl`, which knows the user's way of logging in.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{POD_DIR, Refusal, keys, pod};
use crate::factory::Factory;
use crate::format::{names, shorten, text};
use crate::process::{self, Helper};

/// An exec on a node that is cut off hangs for half a minute, so no call may stand still for longer than this.
const CALL_LIMIT: Duration = Duration::from_secs(15);
pub const RETRY: Duration = Duration::from_secs(1);
/// What the kubelet says of a container that will not start by waiting.
const HOPELESS: [&str; 5] = [
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];
const CONTAINER: &str = "agent";
const RUN_LABEL: &str = "sh.bop/run";
const BOARD_LABEL: &str = "sh.bop/board";

/// Told what a Job is waiting for. Returns whether to go on waiting.
pub type Patience<'a> = &'a dyn Fn(&str) -> Result<bool>;

/// A run's Job. It stays in the context where it began, wherever the user turns kubectl meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    context: String,
    namespace: Option<String>,
    name: String,
}

pub enum Pod {
    Starting(String),
    Running(String),
    /// Its container has ended or cannot start, for this reason.
    Ended(String),
    /// Its container may live on, on a node that is cut off.
    Gone,
}

/// A `kubectl` that goes on running.
pub struct Stream {
    pub reader: BufReader<UnixStream>,
    errors: File,
    _kubectl: Helper,
}

impl Stream {
    /// What `kubectl` has complained of, if anything.
    pub fn complaint(mut self) -> Result<Option<String>> {
        let mut said = Vec::new();
        self.errors.rewind()?;
        self.errors.read_to_end(&mut said)?;
        Ok(complaint(&said))
    }
}

impl Job {
    pub fn named(factory: &Factory, run_id: &str) -> Result<Self> {
        let context = call(process::command("kubectl").args(["config", "current-context"]), "")
            .map_err(|error| Refusal(format!("{error:#}; install kubectl, and point it at the cluster")))?;
        let namespace = factory.settings.config.kubernetes.namespace.clone();
        Ok(Self { context, namespace, name: format!("bop-{run_id}") })
    }

    fn kubectl(&self, args: &[&str]) -> Command {
        let mut kubectl = process::command("kubectl");
        kubectl.arg(format!("--context={}", self.context));
        kubectl.args(self.namespace.iter().map(|name| format!("--namespace={name}"))).args(args);
        kubectl
    }

    fn stream(&self, args: &[&str], limit: Duration) -> Result<Stream> {
        // Unlike a pipe, a socket can time out.
        let ((ours, theirs), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        ours.set_read_timeout(Some(limit))?;
        ours.set_write_timeout(Some(limit))?;
        let mut kubectl = self.kubectl(args);
        kubectl
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(errors.try_clone()?);
        Ok(Stream { reader: BufReader::new(ours), errors, _kubectl: Helper::spawn(&mut kubectl)? })
    }

    /// Makes a call, and waits while the API server is away. What a server that is there denies is a [`Refusal`].
    pub fn patiently<T>(&self, patience: Patience, ask: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let error = match ask() {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if call(&mut self.kubectl(&["get", "--raw=/readyz"]), "").is_ok() {
                // It may have come back just now.
                return ask().map_err(|error| Refusal(format!("{error:#}")).into());
            }
            let reason = format!("the cluster cannot be reached: {error:#}");
            ensure!(patience(&reason)?, Refusal(reason));
            thread::sleep(RETRY);
        }
    }

    /// `limit` is how long the run may take, in seconds.
    pub fn create(&self, factory: &Factory, card: &str, limit: u64) -> Result<()> {
        let settings = &factory.settings.config.kubernetes;
        let labels = json!({ RUN_LABEL: self.name, BOARD_LABEL: board_label(factory) });
        let metadata = json!({ "labels": labels, "annotations": { "sh.bop/card": card } });
        // The second copy tells the pod which of its variables are keys.
        let secret = settings.secret.iter().flat_map(|name| {
            ["", keys::SECRET_PREFIX].map(|prefix| json!({ "prefix": prefix, "secretRef": { "name": name } }))
        });
        let mut job = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": {
                // A second pod would be a second agent.
                "backoffLimit": 0,
                // These two clear up after a board that never comes back.
                "activeDeadlineSeconds": limit.saturating_add(24 * 3600).min(i32::MAX as u64),
                "ttlSecondsAfterFinished": 60,
                "template": { "metadata": metadata, "spec": {
                    "restartPolicy": "Never",
                    "automountServiceAccountToken": false,
                    "enableServiceLinks": false,
                    "securityContext": {
                        "runAsNonRoot": true, "runAsUser": 1000, "runAsGroup": 1000,
                        "seccompProfile": { "type": "RuntimeDefault" },
                    },
                    "volumes": [{ "name": "work", "emptyDir": {} }],
                    "containers": [{
                        "name": CONTAINER,
                        "image": settings.image,
                        "command": ["bop", "pod", pod::VERSION],
                        "envFrom": Vec::from_iter(secret),
                        "resources": settings.resources,
                        "volumeMounts": [{ "name": "work", "mountPath": POD_DIR }],
                        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                        "terminationMessagePolicy": "FallbackToLogsOnError",
                    }],
                }},
            },
        });
        job["metadata"]["name"] = self.name.clone().into();
        // Validating would fetch the server's whole schema.
        match call(&mut self.kubectl(&["create", "--validate=false", "--filename=-"]), &job.to_string()) {
            // The server's code for it. An earlier try got through.
            Err(error) if error.to_string().contains("(AlreadyExists)") => Ok(()),
            created => created.map(drop),
        }
    }

    pub fn delete(&self) -> Result<()> {
        call(&mut self.kubectl(&["delete", "job", &self.name, "--ignore-not-found", "--wait=false"]), "")
            .map(drop)
    }

    fn selector(&self) -> String {
        format!("--selector={RUN_LABEL}={}", self.name)
    }

    pub fn pod(&self) -> Result<Pod> {
        let list: Value =
            call(&mut self.kubectl(&["get", "pods", &self.selector(), "--output=json"]), "")?.parse()?;
        Ok(list["items"].get(0).map_or(Pod::Gone, Pod::of))
    }

    /// Waits for the pod to run, and returns its name. `None` means that it was deleted, or that patience ran out.
    pub fn started(&self, factory: &Factory, patience: Patience) -> Result<Option<String>> {
        let limit = Duration::from_secs(factory.settings.config.kubernetes.start_seconds);
        let mut reason =
            "its Job has no pod; `kubectl get events` in its namespace names any quota or policy in the way"
                .to_owned();
        let watch = || {
            self.stream(
                &["get", "pods", &self.selector(), "--watch", r#"--output=jsonpath={@}{"\n"}"#],
                RETRY,
            )
        };
        let (mut since, mut stream, mut line) = (Instant::now(), watch()?, Vec::new());
        loop {
            match stream.reader.read_until(b'\n', &mut line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(_) if line.ends_with(b"\n") => {
                    match Pod::of(&serde_json::from_slice(&std::mem::take(&mut line))?) {
                        Pod::Running(name) => return Ok(Some(name)),
                        Pod::Gone => return Ok(None),
                        Pod::Ended(why) => bail!(Refusal::of_pod(&why)),
                        Pod::Starting(why) => reason = format!("its pod has not started: {why}"),
                    }
                }
                _ => {
                    // This tells a watch that the server has closed from one that it denies.
                    self.patiently(patience, || self.pod())?;
                    thread::sleep(RETRY);
                    (stream, line) = (watch()?, Vec::new());
                }
            }
            if !patience(&reason)? {
                return Ok(None);
            }
            if since.elapsed() > limit {
                // A cluster that is busy with this board's other runs will have room.
                let others = format!("--selector={BOARD_LABEL}={}", board_label(factory));
                let others =
                    ["get", "pods", &others, "--field-selector=status.phase=Running", "--output=name"];
                let others = self.patiently(patience, || call(&mut self.kubectl(&others), ""))?;
                ensure!(!others.is_empty(), Refusal(reason));
                since = Instant::now();
            }
        }
    }

    pub fn attach(&self, pod: &str) -> Result<Stream> {
        self.stream(
            &["exec", "--stdin", pod, "--container", CONTAINER, "--", "bop", "pod", "--answer"],
            CALL_LIMIT,
        )
    }

    pub fn may_attach(&self) -> Result<()> {
        let asked = call(&mut self.kubectl(&["auth", "can-i", "create", "pods", "--subresource=exec"]), "");
        asked.map(drop).context("you may not exec in pods; add `create` on pods/exec to your role")
    }
}

impl Pod {
    fn of(pod: &Value) -> Self {
        let (status, state) = (&pod["status"], &pod["status"]["containerStatuses"][0]["state"]);
        let why = |part: &Value| {
            let told = ["reason", "message"].into_iter().filter_map(|key| part[key].as_str());
            shorten(&Vec::from_iter(told.map(str::trim)).join(": "), 400)
        };
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        if state["running"].is_object() {
            Self::Running(pod["metadata"]["name"].as_str().unwrap_or_default().to_owned())
        } else if !pod["metadata"]["deletionTimestamp"].is_null()
            || status["reason"].is_string() && status["phase"] == "Failed"
        {
            // The second is a pod that its node has turned away or evicted.
            Self::Gone
        } else if state["terminated"].is_object() {
            Self::Ended(why(&state["terminated"]))
        } else if HOPELESS.iter().any(|reason| state["waiting"]["reason"] == *reason) {
            Self::Ended(why(&state["waiting"]))
        } else if let Some(unplaced) =
            conditions.find(|it| it["type"] == "PodScheduled" && it["status"] == "False")
        {
            Self::Starting(why(unplaced))
        } else {
            Self::Starting(
                Some(why(&state["waiting"])).filter(|why| !why.is_empty()).unwrap_or("Pending".into()),
            )
        }
    }
}

/// Starts a pod as a run would, which alone shows that the role, the image and the Secret are in order.
/// Returns those of `programs` that the pod has.
pub fn examine(factory: &Factory, programs: &[&str]) -> Result<Vec<String>> {
    let mut factory = factory.clone();
    factory.settings.config.kubernetes.start_seconds =
        factory.settings.config.kubernetes.start_seconds.min(60);
    let (job, began) = (Job::named(&factory, &uuid::Uuid::now_v7().to_string())?, Instant::now());
    job.patiently(&|_| Ok(false), || job.create(&factory, "doctor", 0))?;
    let patience =
        |reason: &str| if began.elapsed().as_secs() < 60 { Ok(true) } else { Err(anyhow!("{reason}")) };
    let found = job.started(&factory, &patience).and_then(|pod| {
        let pod = pod.context("its pod was deleted")?;
        let look = r#"for program; do ! command -v "$program" > /dev/null || echo "$program"; done"#;
        call(
            job.kubectl(&["exec", &pod, "--container", CONTAINER, "--", "sh", "-c", look, "sh"])
                .args(programs),
            "",
        )
    });
    let deleted = job.delete();
    let found = found?.lines().map(String::from).collect();
    deleted.map(|()| found)
}

fn board_label(factory: &Factory) -> String {
    names::digest(format!("{}:{}", process::host_name(), factory.board.dir().display()))
}

fn call(kubectl: &mut Command, input: &str) -> Result<String> {
    let output = process::capture(kubectl, input.as_bytes(), CALL_LIMIT)?;
    let complaint = complaint(&output.stderr);
    let printed = process::printed(output).map(process::as_text);
    printed.map_err(|error| complaint.map_or(error.context("kubectl"), anyhow::Error::msg))
}

/// Its last line, as those before it are the log of its retries.
fn complaint(said: &[u8]) -> Option<String> {
    text::last_line(&String::from_utf8_lossy(said)).map(|line| line.trim_start_matches("error: ").to_owned())
}
