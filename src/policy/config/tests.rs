use proptest::prelude::*;

use super::*;
use crate::policy::fixtures::seeded;

const SAMPLE: &str = "mode = \"audit\"\n[[access]]\ngroups = [\"gpu users\"]\ngpus = \"6-7\"\n\
                      [grants]\ngrace = \"1m\"\n[slurm]\nenforced_by = \"scheduler\"\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse(text)
}

#[test]
fn the_shipped_example_states_the_defaults() {
    let example = include_str!("../../../config/config.toml");
    assert_eq!(parse(example), Ok(Config::default()));
    let is_setting =
        |line: &str| line.starts_with('#') && !line.starts_with("# ") && line.len() > 1;
    let uncommented: Vec<&str> = example
        .lines()
        .map(|line| if is_setting(line) { &line[1..] } else { line })
        .collect();
    let config = parse(&uncommented.join("\n")).unwrap();
    assert!(!config.access.is_empty());
    assert_eq!(config.naming(), Config::default().naming());
    // These have no default to show, so the example has a value for each.
    assert!(config.slurm.conf.is_some() && !config.slurm.reserve_options.is_empty());
    assert!(!config.borrow.is_empty() && config.idle != Config::default().idle);
    assert!(!config.notify_command.is_empty() && !config.login_message.is_empty());
    let slurm = SlurmConfig {
        conf: None,
        reserve_options: Vec::new(),
        ..config.slurm
    };
    assert_eq!(
        Config {
            access: Vec::new(),
            borrow: Vec::new(),
            idle: Default::default(),
            notify_command: Vec::new(),
            login_message: String::new(),
            visible_devices: None,
            slurm,
            ..config
        },
        Config::default()
    );
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = parse(SAMPLE).unwrap();
    assert_eq!(
        (
            clean.mode,
            clean.grace.as_secs(),
            clean.enforced_by_scheduler.len()
        ),
        (Mode::Audit, 60, 1)
    );
    let shouting = SAMPLE
        .replace("mode = \"audit\"", "Mode = \"AUDIT\"")
        .replace("[[access", "[[Access");
    for variant in [
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{SAMPLE}\n\n"),
        shouting,
    ] {
        assert_eq!(parse(&variant).as_ref(), Ok(&clean), "{variant}");
    }
}

#[test]
fn a_list_may_be_one_string_and_a_rule_may_be_written_in_any_form_of_table() {
    let clean = parse("[[access]]\nusers = ['alice']\ngpus = '1'").unwrap();
    for text in [
        "[access]\nUsers = 'alice'\ngpus = 1",
        "[[ACCESS]]\nusers = ' alice '\ngpus = [1]",
        "access = [{ users = ['alice'], GPUs = '1' }]",
        "access.users = 'alice'\naccess.gpus = '1'",
    ] {
        assert_eq!(parse(text).as_ref(), Ok(&clean), "{text}");
    }
}

#[test]
fn rules_keep_the_order_and_the_lines_of_the_file_whatever_their_case() {
    let text = ["access", "Access", "access", "ACCESS"]
        .map(|name| format!("[[{name}]]\nusers = 'a'\ngpus = 0\n"))
        .concat();
    let rules = parse(&text).unwrap().access;
    let lines: Vec<usize> = rules.iter().map(|rule| rule.line).collect();
    assert_eq!(lines, [1, 4, 7, 10]);
}

#[test]
fn each_refusal_names_its_line_and_its_cause() {
    for (text, expected) in [
        (
            "\nmdoe = 'audit'",
            "line 2: unknown key \"mdoe\"\n  did you mean \"mode\"?",
        ),
        (
            "[grants]\nmax_duraton = '1d'",
            "line 2: unknown key \"max_duraton\"\n  did you mean \"max_duration\"?",
        ),
        (
            "[logins]\nmode = 'audit'",
            "the keys at this place are share_job_gpus",
        ),
        ("mode = 'off'", "line 1: mode: \"off\" is not a choice"),
        ("mode = 'audit'\nMODE = 'enforce'", "repeated key"),
        ("mode = “audit”", "curly quotes"),
        ("mode\u{a0}= 'audit'", "no-break space"),
        ("\n\nmode = audit", "line 3: "),
        ("allow_system_users = 'no'", "expected true or false"),
        (
            "[jobs]\nvisible_devices = 'index'",
            "the choices are \"numbers\", \"uuid\"",
        ),
        (
            "[slurm]\nconf = 'slurm.conf'",
            "line 2: conf: \"slurm.conf\" is not a full path",
        ),
        (
            "[slurm]\nreserve_options = ['-A', 'admin']",
            "\"-A\" is not one long option",
        ),
        (
            "[slurm]\nreserve_options = '--account=a --qos=b'",
            "is not one long option",
        ),
        ("[pbs]\nconf = '/etc/pbs.conf'", "unknown key \"conf\""),
        (
            "[grants]\ngrace = 30",
            "line 2: grace: the duration \"30\" is ambiguous",
        ),
        (
            "\n[[access]]\nusers = ['a']",
            "line 2: this [[access]] rule has no gpus",
        ),
        ("[[access]]\ngpus = 0", "is for nobody"),
        ("[[access]]\ngpus = 0b11", "line 2: 0b11 is not decimal"),
        ("\nslurm = ['scheduler']", "expected a table"),
        ("access = [['a', [], [], 0]]", "expected a table"),
        ("[Jobs]\n[jobs]", "repeated key"),
        ("[lsf]", "grants, docker, slurm, htcondor, pbs"),
        (
            "[[access]]\nusers = ['a']\ngpus = 'none'",
            "changes nothing",
        ),
        (
            "[[access]]\nusers = ['a']\ncgroups = ['b']\ngpus = 0",
            "mixes",
        ),
        (
            "[[access]]\nusers = ['a']\ngpus = '3-1'",
            "line 3: gpus: the GPU range",
        ),
        (
            "[[access]]\ncgroups = ['ollama.service']\ngpus = 0",
            "system.slice/ollama.service",
        ),
        (
            "[[access]]\ncgroups = ['user.slice/user-1.slice/user@1.service/x']\ngpus = 0",
            "a user can give",
        ),
    ] {
        let refusal = parse(text).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{text}\n{refusal}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_config_is_read_or_refused_by_line(
        at in 0..SAMPLE.len(),
        cut in 0..8usize,
        noise in "\\PC{0,4}",
    ) {
        let text = format!("{}{noise}{}", &SAMPLE[..at], &SAMPLE[(at + cut).min(SAMPLE.len())..]);
        if let Err(refusal) = parse(&text) {
            prop_assert!(refusal.message.starts_with("line "), "{}", refusal);
        }
    }
}
