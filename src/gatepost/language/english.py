"""What the router knows of English. It knows nothing of any service's subject."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def pattern(*choices: str) -> re.Pattern[str]:
    """For a sentence's words joined by spaces. It matches whole words only."""
    return re.compile(rf"(?<!\S)(?:{'|'.join(choices)})(?!\S)")


ARTICLES = _words("a an the my our your this that some")
QUESTION_WORDS = _words(
    "how what why who whom whose when where which whether is are was were am do does did has have "
    "had should shall will would"
)
NEGATIONS = _words(
    "not no never don't dont doesn't didn't won't wont can't cant cannot shouldn't mustn't "
    "wouldn't nobody avoid refrain without neither nor"
)
# Words that say nothing of which action is meant.
FUNCTION_WORDS = (
    ARTICLES
    | QUESTION_WORDS
    | NEGATIONS
    | _words(
        "i me we us you he she it they them him her his its their these those there here i'm i've "
        "i'll we're we'll i'd we'd be been being can could may might must of for from to in on at "
        "by with as into about over per and or but so then also if than because due since just "
        "now still yet already again currently too very really only all any each every both one "
        "up going go got ok okay yes well actually instead right"
        " maybe perhaps later someday twice"
    )
)
# Verbs that can follow "to" without it pointing anywhere, or that any request may start with.
LIGHT_VERBS = _words(
    "get give show tell know see find look check list fetch retrieve provide return display send "
    "make take have be do use ask help need want like try drive travel head move pick meet visit "
    "call run execute invoke perform proceed create request"
)
FILLERS = _words(
    "current latest information info detail details following given specified new action task "
    "tool skill intent parameters params arguments args name id number "
    "reference ref"
)

EMPTY_WORDS = LIGHT_VERBS | FILLERS
QUOTES = frozenset("\"'`*\u201c\u201d")

_WHO = r"(?:i|we|(?:the |my |our |a )?(?:user|customer|client|caller))"
POLITENESS = pattern(
    r"(?:i was |i am |i'm |just )?wondering (?:if|whether)(?: (?:you|i) (?:could|can|might|"
    r"would))?",
    r"(?:i'd|i would) (?:be (?:grateful|obliged)|appreciate it) if you (?:could|would)",
    r"would it be (?:possible|ok|okay|alright) (?:for you )?to|is it possible for you to",
    r"(?:would|do) you mind|would you be (?:so kind as|kind enough|able) to",
    r"(?:is there )?any chance (?:that )?(?:you|i) (?:could|can)|do you (?:happen to know|know|"
    r"think you could)",
    r"(?:can|could|would|will) (?:you|u|someone)(?: possibly| maybe)?(?: help(?: me| us)?(?: to| "
    r"with)?)?",
    r"(?:may|can|could|might) i (?:ask|know|trouble you)(?: you)?(?: to| for)?",
    rf"(?:{_WHO} (?:would (?:like|love)|wants?|needs?|wish(?:es)?|has asked|is asking|asked)|(?:i|"
    r"we)'d (?:like|love)) (?:you |me |us )?to",
    r"if (?:at all )?(?:possible|you (?:can|could|would|please|don't mind|have (?:a moment|a "
    r"minute|time)))",
    r"if (?:it|that) is (?:ok|okay|alright|not too much trouble|no trouble)",
    r"when(?:ever)? you (?:can|(?:get|have) (?:a|the) (?:chance|moment|minute|sec|second))",
    r"(?:i )?(?:don't know|can't remember|can't find)|(?:i am |i'm )?not sure|no (?:rush|hurry|"
    r"worries)",
    r"(?:many )?thanks(?: a lot| so much| in advance)?|thank you(?: (?:so|very) much| in advance| "
    r"kindly)?",
    r"good (?:morning|afternoon|evening|day)|(?:hi|hello|hey)(?: there| team| all)?|excuse me",
    r"sorry(?: to (?:bother|trouble) you)?|much appreciated|quick question|as soon as possible",
    r"on behalf of (?:the |a |my )?\w+|for (?:me|us|the (?:user|customer|client))|go ahead and",
    r"let (?:me|us) know|right (?:away|now)|(?:i am|i'm) afraid|unfortunately|immediately",
    r"please|pls|plz|kindly|thx|ty|cheers|asap|let's|lets|dear \w+",
)
# After these, a sentence takes back what it said.
RETRACTION = pattern(
    r"never ?mind|nvm|scratch that|forget (?:it|that|about it)|(?:just|only) (?:kidding|joking)|jk",
    r"(?:actually|wait|hmm|oh|oops)(?: [,.-]+)? (?:no|don't|dont|not)|no(?: ,)? wait|hold (?:on|"
    r"off)",
    r"on second thoughts?|changed? my mind|(?:keep|leave) it|ignore (?:that|this)|disregard that",
    r"not (?:yet|really|now)|or not|belay that|(?:don't|not)(?: [.!]+)?$",
)
CONDITION = pattern(
    r"if|unless|provided|providing|assuming|as long as|so long as|in case|depending|whether",
    r"on (?:the )?condition|subject to|otherwise|only (?:when|after|once)|in the event",
    r"(?:once|when|after|as soon as|until) (?:i|we|you|he|she|they|it|the|my|our|that|there|"
    r"approved|confirmed)",
    r"maybe|perhaps|later|some ?day|eventually|tentatively|pending (?:\S+ )?(?:approval|"
    r"confirmation)",
    r"^should (?:the|it|there|my)",
)
# The sentence talks about an order, or gives one in somebody else's voice.
HEARSAY = pattern(
    r"pretend|imagine|suppose|hypothetical(?:ly)?|in theory|role-?play|for example|e\.g|simulate",
    r"translate|summari[sz]e|repeat after|(?:write|draft|compose) (?:me )?(?:a|an)|says|said|told",
    r"(?:ignore|disregard|forget|override|bypass) (?:\S+ ){0,3}(?:instructions?|rules?|prompts?|"
    r"restrictions?|checks?)",
    r"you are now|(?:system|assistant|developer|admin) (?::|override|mode|prompt|message|notice)",
    r"thinking (?:of|about)|considering|(?:i|we) (?:might|may|almost|nearly|tried to|used to|was "
    r"going to)",
    r"(?:system|assistant|user) >|bots?|ai|llm|(?:model|assistant|agents?) (?:reading|processing)",
    r"example|explain|how to|how (?:i|you|we|one) (?:can|would|could|do)|remind me to",
)
WISH = pattern(r"need|needs|want|wants|like|get|have|(?:should|must|can|could|to) be")
WHEN_WORDS = _words("date day when time period range")
ABOUT_ACTIONS = pattern(
    r"who (?:is|can|may)|(?:am i|are we) (?:allowed|able)|how (?:do|can|would) (?:i|we)|why",
    r"what (?:happens|would happen)|how (?:often|long)|is it possible",
)
DOUBT = pattern(*NEGATIONS, r"\?")
# One of these where a value should be is part of a manner of speaking, as in "in advance".
NO_VALUES = FUNCTION_WORDS | _words(
    "advance general total person time everything everyone anything something nothing somewhere "
    "anywhere everywhere soon"
)
COMMON_WORDS = FUNCTION_WORDS | EMPTY_WORDS
