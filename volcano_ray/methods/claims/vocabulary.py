"""What a tagger does not know about English nouns. Any noun is an object unless it is ruled out."""

import re

from volcano_ray.core.phrases import with_article


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLOURS = _words(
    "beige black blue brown golden gray green grey orange pink purple red tan teal white yellow"
)

# Other languages' commonest words, which English has too, in names and loans.
FOREIGN = _words("con das de del der des die du een ein el en est et il la le les um un una une y")

# Before "of", these only measure what follows: "a pair of shoes", "a blanket of snow".
_MEASURES = _words(
    """amount army array assortment bed bit blanket body bunch canopy carpet chunk cloud cluster
    collection couple crowd curtain dozen expanse field fleet flock flood forest group handful heap
    herd kind layer line lot mass mix mixture mountain number ocean pack pair patch piece pile
    portion range river row sea selection series serving set sheet slice sort stack stream stretch
    strip tower type variety wall wave"""
)

_UNCOUNTABLE = _words(
    """art artwork bark beef bread broccoli butter cabbage celery cheese chocolate coffee corn cream
    debris food footwear frosting fruit furniture gear graffiti gravel ham hay headgear ice jewelry
    juice ketchup lettuce luggage meat milk moss mud mustard paint paper pasta pork rain rice salt
    sand sauce sauerkraut seating smoke snow soap soil soup spinach steam sugar tea toast trash
    water wine"""
)
_UNIQUE = _words("moon ocean sea")

PEOPLE = _words("boy child children girl individual lady man people person player rider woman")

_PICTURE = """angle backdrop background blur camera caption close-up closeup composition contrast
    depth detail exposure focus foreground frame glimpse illustration image lens overview
    perspective photo photograph photographer pic picture portrait scene shot snapshot subject
    summary view viewer viewpoint"""
_PLACE = """air altitude area back base border bottom center centre city cityscape corner country
    countryside direction distance downtown east ecosystem edge end exterior front habitat half home
    horizon indoors inside interior landscape left level mid-air midair middle nature neighborhood
    north opening outdoors outside place point quadrant rear region right route scenery setting side
    site south space spot surface surroundings terrain tip top town venue vicinity village west wild
    wilderness world zone"""
_QUALITY = """accent aesthetic age appeal balance beauty build character characteristic charm circle
    close color colour comfort crunch curvature curve cut damage dark decor demeanor design
    dimension dynamics effect fashion feel finish fit flavor flow form format glow gradient grain
    grandeur heat height hint hue layout length light lighting look make material model mood motif
    palette pattern pose posture print purpose scale scheme semi-circle shade shadow shape sheen
    silhouette size speed stance state stripe style sunlight sunshine taste tear temperature texture
    theme tone touch trim value warmth wear weight width wingspan"""
_TIME = """afternoon autumn century climate dawn day daylight daytime dusk era evening fall hour
    minute moment morning night nighttime period season second spring stage summer sunrise sunset
    time today weather week while winter year"""
_ACTIVITY = """act action approach attempt baseball basketball bite break care catch challenge
    contact control dance drive effort event exercise flight football fun game gathering gaze
    gesture golf grip handling hit hockey journey jump kickflip landing leisure maneuver match meal
    meeting motion move nap party pitch play positioning practice process race rest ride role run
    serve show skill sleep smile soccer sport step stop stroll stunt swing takeoff task tennis tour
    traffic transport travel trick trip turn use walk work"""
_IDEA = """access account airline answer aspect atmosphere basis boundary breed case category cause
    choice class concept content context culture data description effect example fact factor feature
    genre goal history honor idea impact ingredient interest interface issue lack league life list
    manner means method midst mode name need note order origin parallel part peace protein question
    reason respect result sale sense service setup source species standard story support symbol
    system team term topic total way whole"""
_ANYTHING = """accessory addition amount array being bit body bunch chunk cluster component couple
    display element entity equipment figure gear group item kind layer line lot mix number object
    one other others pair patch piece portion range row series set sort structure stuff thing type
    unit variety"""
_WRITING = "brand digit font language letter lettering logo marking message numeral text title word"
# Small models deny these three kinds even where they are in plain sight.
_BACKDROP = """ceiling cloud dirt field floor flooring foliage grass greenery ground lawn plain sky
    sun vegetation wall"""
_CLOTHES = """attire clothes clothing coat jacket jeans jersey outfit pants shirt shorts sleeve
    t-shirt trousers uniform"""
_BODY = """arm beak beard belly cheek chest chin ear elbow eye face feather feet finger flesh foot
    fur hair hand head hip hooves horn joint knee lap leg limb lip mane mouth muscle muzzle neck
    nose paw shoulder skin snout tail teeth thumb toe tongue torso trunk tusk waist whisker wing
    wrist"""
_MATERIAL = """aluminum asphalt brick ceramic concrete cotton fabric gold iron leather marble metal
    plastic porcelain rubber silver steel wood wool"""

_NO_OBJECTS = _words(
    f"{_PICTURE} {_PLACE} {_QUALITY} {_TIME} {_ACTIVITY} {_IDEA} {_ANYTHING} {_WRITING} "
    f"{_MATERIAL} {_BACKDROP} {_CLOTHES} {_BODY}"
) | COLOURS - {"orange"}
_VAGUE = _words(f"{_PICTURE} {_ANYTHING}")
_ABSTRACT = re.compile(
    r"\w{3}(?:[ct]ion|ssion|ment|ness|ity|ism|[ae]nc[ey]|hood|ship|ogy|ety)$|^mid-"
)
_CONCRETE = _words(  # whatever their endings suggest
    "ambulance appliance garment instrument lotion monument ornament spaceship station"
)
_CONCRETE_IN_COMPOUND = _words("case frame light set")  # as in "picture frame"


def singulars(noun: str) -> set[str]:
    """The noun, and whatever it could be the regular plural of."""
    endings = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"))
    return {noun} | {noun.removesuffix(many) + one for many, one in endings if noun.endswith(many)}


def first_mention(name: str) -> str:
    """As in "a dog", "the moon" and "snow"."""
    if name.rpartition(" ")[2] in _UNCOUNTABLE:
        return name
    return f"the {name}" if name in _UNIQUE else with_article(name)


def is_measure(noun: str) -> bool:
    return not _MEASURES.isdisjoint(singulars(noun))


def is_vague(noun: str) -> bool:
    return not _VAGUE.isdisjoint(singulars(noun))


def names_object(noun: str, *, in_compound: bool = False) -> bool:
    forms = singulars(noun)
    if forms & _CONCRETE or (in_compound and forms & _CONCRETE_IN_COMPOUND):
        return True
    return not any(each in _NO_OBJECTS or _ABSTRACT.search(each) for each in forms)


def forms_in(text: str) -> set[str]:
    """Each word of the text, in every form that it may have in the singular."""
    return {form for word in re.findall(r"[\w-]+", text.lower()) for form in singulars(word)}
