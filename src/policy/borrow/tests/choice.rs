//! Which GPUs are handed out, and which are not.

use super::*;
use crate::policy::cleanup::Step;

#[test]
fn a_released_gpu_that_stays_open_counts_and_is_emptied_only_for_someone_who_needs_it() {
    let mut lab = Lab::new("max_gpus = 3\nhours_per_week = 100");
    lab.borrow(ALICE, 2, HOUR).unwrap();
    lab.processes = vec![fixtures::process(100_001, &[0, 1])];
    lab.release(ALICE, 1).unwrap();
    assert_refused(
        lab.ask(wish(ALICE, Kind::Run, 2, None), false),
        &["you still have GPUs 0, 1 open"],
    );
    lab.wait(HOUR);
    assert_eq!(
        lab.world.hours.used_by(&account(ALICE), &lab.world.now),
        2 * HOUR
    );

    let (easy, hard) = (lab.start(BOB, 2), lab.world.waiting.last_ticket + 1);
    lab.settle();
    assert_eq!((lab.gpus(easy), lab.signals()), (vec![2, 3], vec![]));
    lab.start(CAROL, 1);
    lab.wait(Duration::ZERO);
    assert_eq!(
        (lab.gpus(hard), lab.signals()),
        (vec![], vec![Signal::Term])
    );
    lab.wait(MINUTE);
    assert_eq!(
        (lab.gpus(hard), lab.signals()),
        (vec![], vec![Signal::Term, Signal::Kill])
    );
    lab.processes.clear();
    lab.world
        .cleanups
        .retain(|cleanup| !matches!(cleanup.step, Step::Wait(_)));
    lab.settle();
    assert_eq!(lab.gpus(hard), [0]);
}

#[test]
fn borrowing_again_gives_the_gpu_that_ones_own_programs_are_still_on() {
    let mut lab = Lab::new("max_gpus = 1");
    let bobs = lab.start(BOB, 1);
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.finish(bobs);
    lab.processes = vec![fixtures::process(ALICE, &[1])];
    lab.wait(HOUR);
    let again = lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.settle();
    assert_eq!((lab.gpus(again), lab.signals()), (vec![1], vec![]));
    assert_eq!(lab.world.cleanups, []);
}

#[test]
fn a_gpu_that_is_in_use_unreachable_or_a_services_is_not_handed_out_but_a_monitors_is() {
    let mut lab = Lab::new("[[access]]\ncgroups = 'system.slice/a.service'\ngpus = '0'");
    let mut monitor = fixtures::process(BOB, &[0, 1, 2, 3]);
    monitor.name = "nvtop".to_owned();
    lab.processes = vec![monitor, fixtures::process(0, &[1])];
    let survey = Survey {
        unreachable: vec![lab.world.inventory.id(GpuUnit::whole(Index(2)))],
        ..Survey::default()
    };
    for count in [2, 1] {
        let newcomer = Newcomer {
            waiter: wish(ALICE, Kind::Run, count, None),
            may_wait: true,
            is_for_slurm: false,
        };
        lab.play(Round {
            newcomer: Some(newcomer),
            survey: Some(survey.clone()),
            ..Round::default()
        })
        .unwrap();
    }
    assert_eq!([lab.gpus(1), lab.gpus(2)], [vec![], vec![3]]);
    assert_refused(lab.borrow(BOB, 4, HOUR), &["this host has 3 GPUs"]);
}

#[test]
fn a_mixed_host_lends_its_own_free_gpus_first_and_a_grant_is_tied_only_to_ones_own_job() {
    let mut lab = Lab::new("");
    lab.world.resolved.trees = fixtures::world("").resolved.trees;
    let slurms = [0, 1, 2].map(|index| lab.world.inventory.id(GpuUnit::whole(Index(index))));
    lab.world.resolved.trees.get_mut("slurm").unwrap().gpus = Some(slurms.to_vec());
    let tickets = [ALICE, BOB].map(|uid| lab.borrow(uid, 1, HOUR).unwrap());
    assert_eq!(tickets.map(|ticket| lab.gpus(ticket)), [vec![3], vec![]]);
    assert_eq!(lab.world.waiting.waiters, []);

    fixtures::start(&mut lab.world, "7", BOB, "1,2");
    let tie =
        |uid, count| Command::BorrowFromJob(wish(uid, Kind::Borrow, count, None), "7".to_owned());
    assert_refused(lab.run(tie(ALICE, 1)), &["not one of yours"]);
    assert_refused(lab.run(tie(BOB, 3)), &["has 2 GPUs here"]);
    lab.run(tie(BOB, 1)).unwrap();
    assert_eq!(lab.gpus(lab.world.waiting.last_ticket), [1]);
    assert_refused(lab.run(tie(BOB, 1)), &["tied to that job already"]);
    assert_refused(lab.extend(BOB, 2, MINUTE), &["cannot be extended"]);
    lab.processes = vec![fixtures::process(BOB, &[1])];
    lab.run(Command::EndJob(JobKey::new("slurm", "7"))).unwrap();
    lab.settle();
    assert_eq!(lab.signals(), [Signal::Term]);
}

#[test]
fn a_drained_gpu_is_lent_to_nobody_and_a_waiter_for_it_holds_nobody_up() {
    let mut lab = Lab::new("");
    let gpus = || crate::policy::select::GpuList::parse("0").unwrap();
    let first = lab.start(ALICE, 1);
    let large = lab.start(BOB, 4);
    let (by, reason) = (account(0), String::new());
    lab.run(Command::Drain {
        gpus: gpus(),
        by: by.clone(),
        reason,
    })
    .unwrap();
    lab.finish(first);
    let small = lab.start(CAROL, 1);
    assert_eq!((lab.gpus(large), lab.gpus(small)), (vec![], vec![1]));
    lab.run(Command::Undrain { gpus: gpus(), by }).unwrap();
    lab.finish(small);
    assert_eq!(lab.gpus(large), [0, 1, 2, 3]);
}

#[test]
fn a_rule_that_offers_another_schedulers_gpus_is_refused() {
    let mut world = fixtures::world("[[borrow]]\ngpus = '0-1'");
    let mut tree = world.resolved.trees.remove("slurm").unwrap();
    tree.gpus = Some(vec![world.inventory.id(GpuUnit::whole(Index(1)))]);
    world.resolved.trees.insert("htcondor".to_owned(), tree);
    assert_refused(pool::check(&world), &["line 1", "offers GPU 1"]);
}
