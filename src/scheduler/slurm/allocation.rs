//! A job's GPUs on one node, from `scontrol --details show job`.

use super::hostlist;
use crate::error::{Error, Result};

/// A job's positions on one node, and its SLUID. The text holds the job's name and comment, in
/// which its owner can imitate any line but remove none. So a text in which a field is repeated is
/// refused.
pub fn parse<'a>(details: &'a str, id: &str, node: &str) -> Result<(Vec<usize>, Option<&'a str>)> {
    let uncertain = || {
        Error::failed(format!(
            "cannot tell the GPUs of Slurm job {id} from `scontrol --details show job`"
        ))
        .fix("wait for it to end, or cancel it")
    };
    if !details.starts_with(&format!("JobId={id} ")) || details.contains("\nJobId=") {
        return Err(uncertain());
    }
    let on_node = details.lines().filter(|line| {
        let list = line
            .trim_start()
            .strip_prefix("Nodes=")
            .and_then(|rest| rest.split(' ').next());
        list.is_some_and(|list| hostlist::contains(list, node))
    });
    let [line] = on_node.collect::<Vec<_>>()[..] else {
        return Err(uncertain());
    };
    let sluids: Vec<&str> = details
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("SLUID="))
        .collect();
    if sluids.len() > 1
        || sluids.iter().any(|sluid| {
            sluid.len() != 14 || !sluid.bytes().all(|byte| byte.is_ascii_alphanumeric())
        })
    {
        return Err(uncertain());
    }
    let gres = line.split_once(" GRES=").map_or("", |(_, gres)| gres);
    Ok((
        positions(gres).ok_or_else(uncertain)?,
        sluids.first().copied(),
    ))
}

/// Reads `gpu:a100:3(IDX:0-1,3)`, or shares as `shard:2(0/4,2/4)`, among others of either form.
fn positions(gres: &str) -> Option<Vec<usize>> {
    let mut positions = Vec::new();
    for (name, detail) in gres.split(')').filter_map(|item| item.split_once('(')) {
        let resource = name.rsplit(',').next()?.split(':').next()?;
        match (resource, detail.strip_prefix("IDX:")) {
            (_, Some("" | "N/A")) => {}
            ("gpu" | "shard" | "mps", Some(ranges)) => {
                positions.extend(
                    hostlist::numbers(ranges)?
                        .iter()
                        .filter_map(|number| number.parse::<usize>().ok()),
                );
            }
            ("shard" | "mps", None) if !detail.starts_with("CNT:") => {
                let in_use = detail
                    .split(',')
                    .enumerate()
                    .filter(|(_, share)| !share.starts_with("0/"));
                positions.extend(in_use.map(|(position, _)| position));
            }
            _ => {}
        }
    }
    positions.sort_unstable();
    positions.dedup();
    Some(positions)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn details(name: &str, gres: &str) -> String {
        format!(
            "JobId=7 JobName={name}\n   JobState=RUNNING\n     Nodes=n0 CPU_IDs=0 Mem=0 \
             GRES=gpu:1(IDX:5)\n     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES={gres}\n"
        )
    }

    #[test]
    fn a_running_jobs_positions_are_those_on_this_node() {
        for (gres, expected) in [
            ("", &[][..]),
            ("x(CNT:2),gpu:a100:3(IDX:0-1,3)", &[0, 1, 3]),
            ("shard:2(0/4,2/4)", &[1]),
            ("gpu:b:2(IDX:4-5),gpu:c:0(IDX:),gpu:a:1(IDX:0)", &[0, 4, 5]),
            ("gpu:2(IDX:0-1),shard:8(4/4,4/4)", &[0, 1]),
        ] {
            assert_eq!(
                parse(&details("a", gres), "7", "n2").unwrap().0,
                expected,
                "{gres}"
            );
        }
    }

    #[test]
    fn a_job_name_that_imitates_an_allocation_gains_nothing() {
        let forged = "\n     Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)\n";
        for name in [forged.to_owned(), format!("{forged}JobId=8 JobName=b")] {
            let in_an_array =
                details(&name, "").replacen("JobName", "ArrayJobId=7 ArrayTaskId=0 JobName", 1);
            assert!(
                parse(&details(&name, ""), "7", "n2").is_err()
                    && parse(&in_an_array, "7", "n2").is_err()
            );
        }
    }
}
