//! A real two-node cluster, which bop uses under the role that it ships.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, thread};

use serde_json::Value;

pub const IMAGE: &str = "localhost/bop-agent:test";
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Cluster {
    dir: tempfile::TempDir,
    /// How many more connections are to be cut once they have carried a megabyte: towards the cluster, and back.
    pub cuts: [Arc<AtomicU32>; 2],
    _turn: MutexGuard<'static, ()>,
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

impl Cluster {
    /// `programs` go into the image. Two clusters at once would starve each other of the processor.
    pub fn start(programs: &[&str]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = Self { dir: tempfile::tempdir().unwrap(), cuts: Default::default(), _turn: turn };
        cluster.script("up", programs);
        cluster.kubectl(&["create", "namespace", "agents"]);
        cluster.kubectl(&["label", "namespace", "agents", "pod-security.kubernetes.io/enforce=restricted"]);
        cluster.kubectl(&["apply", "--filename", &format!("{ROOT}/kubernetes/role.yaml")]);

        let mut config: Value =
            cluster.kubectl(&["config", "view", "--raw", "--output=json"]).parse().unwrap();
        config["users"][0]["user"] =
            serde_json::json!({ "token": cluster.kubectl(&["create", "token", "bop"]) });
        let server = &mut config["clusters"][0]["cluster"]["server"];
        *server =
            format!("https://{}", cluster.relay(server.as_str().unwrap().replace("https://", ""))).into();
        fs::write(cluster.kubeconfig(), config.to_string()).unwrap();
        cluster
    }

    fn relay(&self, server: String) -> String {
        let (listener, cuts) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.cuts.clone());
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                for ((from, to), cuts) in
                    [(&client, &server), (&server, &client)].into_iter().zip(cuts.clone())
                {
                    let (from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || -> io::Result<()> {
                        to.set_nodelay(true)?;
                        let is_cut = |_| {
                            cuts.try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1))
                                .is_ok()
                        };
                        let carried = io::copy(&mut (&from).take(1 << 20), &mut to);
                        let rest = match carried {
                            Ok(bytes) if bytes == 1 << 20 && !is_cut(()) => io::copy(&mut &from, &mut to),
                            other => other,
                        };
                        to.shutdown(Shutdown::Both).and(from.shutdown(Shutdown::Both)).and(rest.map(drop))
                    });
                }
            }
        });
        address
    }

    #[track_caller]
    fn script(&self, verb: &str, args: &[&str]) -> String {
        output(Command::new(format!("{ROOT}/testkit/cluster.sh")).arg(verb).arg(self.dir.path()).args(args))
    }

    /// As the cluster's administrator.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        self.script("kubectl", &[&["--namespace=agents"], args].concat())
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("role.kubeconfig")
    }

    pub fn program(&self) -> PathBuf {
        self.dir.path().join("bin/kubectl")
    }

    /// The running pods, as card, name and node.
    pub fn pods(&self) -> Vec<[String; 3]> {
        let columns = r#"--output=jsonpath={range .items[*]}{.metadata.annotations.sh\.bop/card} {.metadata.name} {.spec.nodeName}{"\n"}{end}"#;
        let listed = self.kubectl(&["get", "pods", "--field-selector=status.phase=Running", columns]);
        listed
            .lines()
            .map(|line| Vec::from_iter(line.split(' ').map(String::from)).try_into().unwrap())
            .collect()
    }

    /// `state` is `up` or `down`.
    pub fn set_link(&self, node: &str, state: &str) {
        self.script("net", &["hub", "ip", "link", "set", node, state]);
    }

    pub fn api_server(&self) -> u32 {
        let pattern = format!("^kube-apiserver .*{}", Path::display(self.dir.path()));
        output(Command::new("pgrep").args(["-f", &pattern])).parse().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.script("down", &[]);
    }
}
